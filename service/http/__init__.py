"""The HTTP layer that servers and routers share: routes, middleware, auth and lifecycle."""
