"""coffea's lookup tools, lowered from their tables. Importing this does not import coffea."""

from distrag.trace.libraries.lookups.hooks_adapter import for_tracers as for_tracers  # and registers the patches
