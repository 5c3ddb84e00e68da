"""One interface to folders on a disk and on S3."""
