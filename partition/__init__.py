"""Tables to a partitioned Arrow store, and reading that store."""
