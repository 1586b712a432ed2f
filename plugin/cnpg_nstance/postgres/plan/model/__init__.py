"""The planner's vocabulary: what it is given, and what it can ask for."""
