"""The web console and the JSON API. They run in their own process, so they never block intake."""
