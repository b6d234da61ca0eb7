"""The inference job, and the exact whole-graph pass that training also scores with."""
