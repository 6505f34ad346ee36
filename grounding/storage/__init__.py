"""Memory and disk caches, bundled resources, and the base of stored configs."""
