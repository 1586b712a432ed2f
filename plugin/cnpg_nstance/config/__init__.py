"""The plugin's config: its model, and how it is read."""
