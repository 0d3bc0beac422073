"""What the services share: settings, tables, blobs, the job queue and the access rules."""
