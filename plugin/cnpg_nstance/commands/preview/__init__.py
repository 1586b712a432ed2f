"""What the planner would do after an edit. docs/commands.md describes it."""
