"""What `--dry-run` writes, given to kubectl."""

from tests.services.azure.command_line import fedgap
from tests.services.kubernetes.fixtures import EXAMPLES, eventually
from tests.services.kubernetes.studies import study_at


def test_a_restricted_namespace_accepts_the_examples_manifests_without_a_warning(kube):
    kube("create", "namespace", "strict")
    kube(
        "label",
        "namespace",
        "strict",
        *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")),
    )
    study = EXAMPLES / "study.yaml"
    assert (
        fedgap("run", study, "--target=lab", "--out=out", "--dry-run", "--set=targets.lab.namespace=strict").status == 0
    )

    said = kube("apply", "--filename=out/jobs", "--dry-run=server", "--validate=strict", "--warnings-as-errors")

    # Prepare, the search, three central runs, the federated ones, evaluate.
    assert (said.count("job.batch/"), said.count("service/")) == (7, 3)


def test_an_applied_manifest_holds_all_that_its_job_needs_and_users_text_stays_text(kube, site):
    variables = {"A": "n", "B": "1e3", "C": "$(HOME) $$", "D": "0o7", "E": "two\nlines: #"}
    study = study_at(site, {"variables": variables})
    written = fedgap("run", study, "--target=lab", "--out=out", "--dry-run", "--set=targets.lab.variables.B='1e3'")

    kube("apply", "--filename", written.out.splitlines()[0])

    (pod,) = eventually(lambda: kube.get("pods", "-n", site.namespace, "--field-selector=status.phase=Running"))
    script = "/usr/bin/env -0; id -u; stat -fc %T /dev/shm; touch /data/new 2>&1; true"
    *listed, seen = kube("exec", pod["metadata"]["name"], "-n", site.namespace, "--", "sh", "-c", script).split("\0")
    assert {f"{name}={value}" for name, value in variables.items()} <= set(listed)
    assert seen.splitlines() == ["1000", "tmpfs", "touch: /data/new: Read-only file system"]
    (job,) = eventually(
        lambda: [job for job in kube.get("jobs", "-n", site.namespace) if "conditions" in job["status"]]
    )
    assert job["status"].get("succeeded") == 1, kube("logs", pod["metadata"]["name"], "-n", site.namespace)
    assert list(site.runs.glob("fedgap/study-*/split.csv"))
