"""The custom resources, and the keys and reasons that users see."""
