"""What the planner would do after an edit. docs/preview.md describes it."""
