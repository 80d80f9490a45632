from ds4ctl.api.events import Event as Event  # BRIDGE
