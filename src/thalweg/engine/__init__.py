"""One guarded training step, without any I/O."""

from thalweg.deprecation import moved_module

# Users' pickles of recipes, scalers and models name their classes' modules.
moved_module("thalweg.engine.boost.switches", "thalweg.engine.boost.settings")
moved_module("thalweg.engine.casting", "thalweg.engine.amp.casting")
moved_module("thalweg.engine.group_scaler", "thalweg.engine.amp.group_scaler")
moved_module("thalweg.engine.precision", "thalweg.engine.amp.precision")
moved_module("thalweg.engine.scalers", "thalweg.engine.amp.scalers")
moved_module("thalweg.engine.steering", "thalweg.engine.early_stopping")
