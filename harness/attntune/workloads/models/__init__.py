"""A model's config.json as kinds of attention layer. docs/reference/models.md lists them."""
