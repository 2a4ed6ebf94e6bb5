"""A model's config.json as kinds of attention layer. docs/models.md lists what is understood."""
