"""Back ends supply the ops, the weight and cache layouts, and the all-gather."""
