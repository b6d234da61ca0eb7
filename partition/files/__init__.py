"""Files on any fsspec file system: their locations and checksums, and the folders that we may write to."""
