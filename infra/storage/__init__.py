"""Folders on a disk or on S3, used alike."""
