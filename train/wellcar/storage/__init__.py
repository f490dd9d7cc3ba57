"""Places that outlive a host: folders and S3 prefixes."""
