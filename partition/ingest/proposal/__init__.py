"""The steps of `partition.ingest.guess`, which proposes a `data` section for a folder of tables."""
