"""The planner, and the fused and chunked ways to compute a layer. All give the numbers of the equation."""
