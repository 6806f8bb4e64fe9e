"""The private methods of transformers' trainer that ours override."""

import inspect

import transformers

# Each one's name, and the parameters that we go by.
_OVERRIDDEN = {
    "_get_num_items_in_batch": ("batch_samples", "device"),
    "_inner_training_loop": ("resume_from_checkpoint",),
    "_save_optimizer_and_scheduler": ("output_dir",),
}


def require_private_methods() -> None:
    """An override of a method that has been renamed would never run, and nothing would say so."""
    for name, parameters in _OVERRIDDEN.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or not inspect.signature(method).parameters.keys() >= set(parameters):
            raise RuntimeError(
                f"fusestep's trainers do not fit transformers {transformers.__version__}, whose "
                f"Trainer has no {name} that takes {', '.join(parameters)}: use transformers' own "
                "Trainer with fusestep.hf.patch, or another release of either"
            )
