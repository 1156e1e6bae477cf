"""In the source, not in the package's metadata, because a job runs fedgap from a snapshot without installing it."""

__version__ = "0.2.0"
