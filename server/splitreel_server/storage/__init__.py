"""What the server keeps on disk: the job database, and the data folder."""
