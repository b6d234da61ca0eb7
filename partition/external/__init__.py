"""Work that does not fit in memory: the budget, spill files, the external sort, and resumable stages."""
