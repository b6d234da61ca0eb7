"""`ugnn search`: finds fillings and settings for a store, or measures what each slot adds."""
