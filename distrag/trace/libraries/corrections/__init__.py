"""correctionlib's corrections, lowered from their JSON. Importing this does not import correctionlib."""

from distrag.trace.libraries.corrections import evaluation as evaluation  # registers the patches and the lowering
