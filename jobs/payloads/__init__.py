"""`payload_url`: bodies over the broker's limit, kept in S3 or a shared folder."""
