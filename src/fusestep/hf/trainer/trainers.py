"""Drop-ins for `transformers.Trainer` and `Seq2SeqTrainer`."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from ..call import Smoothing, TokenCounts, changes_the_divisor
from ..forward import call_options_of, require_our_forward, with_call_options
from ..patch_state import Patch, language_model, patch_of, unwrapped
from ..patching import counting, patched
from ..readers import reader_around
from .divisor import divisor_with_options
from .optimizer import WithAdamW, checked_options
from .overrides import require_private_methods

# Earlier releases average a smoothed loss over each micro-batch alone.
_SMOOTHS_BY_BATCH = "num_items_in_batch" in inspect.signature(LabelSmoother.__call__).parameters
_OWN_CODE = (
    "your own code, such as a compute_loss, gets the model's outputs and may read the logits"
)


def _require_liger_without_its_loss(args: Any) -> None:
    config = args.liger_kernel_config or {}
    has_loss = config.get("fused_linear_cross_entropy", True) or config.get("cross_entropy", False)
    if args.use_liger_kernel and has_loss:
        raise ValueError(
            "use_liger_kernel would put Liger's loss in place of fusestep's. To keep its other "
            "kernels, pass liger_kernel_config={'fused_linear_cross_entropy': False}"
        )


def _require_known_shift(lm: Any) -> None:
    """transformers' own smoothing shifts the labels only for the classes that it knows by name."""
    is_known = type(lm).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    if not is_known and lm.can_generate() and not lm.config.is_encoder_decoder:
        raise ValueError(
            f"transformers would not shift the labels of {type(lm).__name__} for "
            "label_smoothing_factor, and fusestep has not patched it: call fusestep.hf.patch(model)"
        )


class Trainer(WithAdamW):
    """Patches a model with a vocabulary head, and trains any with `fusestep.AdamW`.

    A model that is patched already keeps its options. An optimizer that is passed in, or any
    `optim` but torch's AdamW, is used as it is. `optim_args` takes the optimizer's options.

    Args:
        token_accuracy: Also log the share of labels that the model predicts. It needs no logits.

    Examples:
        >>> import tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1))
        >>> arguments = transformers.TrainingArguments(
        ...     folder.name, use_cpu=True, optim_args="state_dtype=8bit"
        ... )
        >>> Trainer(model, arguments).create_optimizer().defaults["state_dtype"]
        '8bit'
        >>> folder.cleanup()
    """

    label_smoother: Any

    def __init__(self, *args: Any, token_accuracy: bool = False, **kwargs: Any) -> None:
        self._counts = TokenCounts() if token_accuracy else None
        self._plain_losses: list[Tensor] | None = None
        self._is_built = False
        self._has_counted = False
        require_private_methods()
        super().__init__(*args, **kwargs)
        self._is_built = True
        self._expects_ours = checked_options(self) is not None
        self._patch(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        return self._patch(model) if self._is_built else model

    def _why_unfused(self, is_patched: bool) -> str | None:
        if self.compute_loss_func is not None:
            return "compute_loss_func needs the logits"
        if not is_patched and self.args.n_gpu > 1:
            return "DataParallel cannot replicate a patched model (launch with torchrun instead)"
        return None

    def _patch(self, model: Any) -> Any:
        lm = language_model(model)
        state = patch_of(model)
        if lm is None:
            reason: str | None = "the model has no vocabulary head"
        elif (reason := self._why_unfused(state is not None)) is None:
            _require_liger_without_its_loss(self.args)
            state = state or patch_of(patched(model, Patch({}, on_purpose=False)))
        if reason is not None:
            message = f"fusestep: {reason}, so the loss cannot be fused"
            if self._counts is not None or (state is not None and state.strict):
                raise ValueError(f"{message}, which token_accuracy and strict need")
            if state is not None and state.options:
                message += f", and the options {sorted(state.options)} of hf.patch have no effect"
            if lm is not None:
                warnings.warn(message, stacklevel=2)
        epsilon = self.args.label_smoothing_factor
        if epsilon and lm is not None and state is None and self.compute_loss_func is None:
            _require_known_shift(lm)
        if (
            epsilon
            and state is not None
            and state.options.get("label_smoothing", epsilon) != epsilon
        ):
            raise ValueError(
                f"label_smoothing_factor is {epsilon}, but the model was patched with "
                f"label_smoothing={state.options['label_smoothing']}: expected only one of them"
            )
        return model

    @contextmanager
    def _calling_the_model(self, **options: Any) -> Iterator[None]:
        options = {"reader": _OWN_CODE, "count_fits_options": self._has_counted, **options}
        with with_call_options(self.model, **options), counting(self.model, self._counts):
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._calling_the_model():
            return super().training_step(*args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        self._has_counted = True
        count = super()._get_num_items_in_batch
        state = patch_of(self.model)
        if state is None or not changes_the_divisor(state.options) or self.compute_loss_func:
            return count(batch_samples, device)
        return divisor_with_options(self, state, batch_samples, lambda given: count(given, device))

    def _reader(self, model: Any, return_outputs: bool) -> str | None:
        """What may read the logits of the call that `compute_loss` is about to make."""
        in_evaluation = call_options_of(self.model).loss_only and not self._overrides_compute_loss()
        next_in_line = super().compute_loss.__func__
        if (
            return_outputs and not in_evaluation
        ) or next_in_line is not transformers.Trainer.compute_loss:
            return _OWN_CODE
        return reader_around(model)

    def _overrides_compute_loss(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not Trainer.compute_loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if patch_of(self.model) is None or self.compute_loss_func is not None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        require_our_forward(unwrapped(self.model))
        options: dict[str, Any] = {"reader": self._reader(model, return_outputs)}
        smoother = self.label_smoother
        if type(smoother) is LabelSmoother and "labels" in inputs:
            # The model gets its labels, so that its own loss settles whether they are shifted.
            normalizer = num_items_in_batch if _SMOOTHS_BY_BATCH else None
            options["smoothing"] = Smoothing(smoother.epsilon, normalizer)
            self.label_smoother = None
        try:
            with with_call_options(self.model, **options):
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        finally:
            self.label_smoother = smoother

    def _ignores_logits(self, prediction_loss_only: bool) -> bool:
        return prediction_loss_only

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        losses: list[Tensor] | None = None if self._plain_losses is None else []
        loss_only = self._ignores_logits(prediction_loss_only)
        rows = len(inputs["labels"]) if losses is not None and "labels" in inputs else 0
        # Evaluation by generation calls the model without going through `compute_loss`.
        reader = _OWN_CODE if self._overrides_compute_loss() else reader_around(model)
        with self._calling_the_model(loss_only=loss_only, plain_losses=losses, reader=reader):
            result = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        if losses and self._plain_losses is not None:  # averaged as the loss is
            self._plain_losses.append(self.gather_function(losses[0].repeat(rows)))
        return result

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        state = patch_of(self.model)
        prefix = metric_key_prefix
        changes = {"weight", "label_smoothing", "z_loss", "logit_scale", "softcap"}
        is_changed = state is not None and (changes & state.options.keys() or self.label_smoother)
        training_counts = self._counts
        self._counts = training_counts and TokenCounts()
        self._plain_losses = [] if is_changed else None
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, prefix
            )
            if self._plain_losses:
                output.metrics[f"{prefix}_plain_loss"] = torch.cat(self._plain_losses).mean().item()
            output.metrics.update(self._accuracy(f"{prefix}_"))
            return output
        finally:
            self._counts = training_counts
            self._plain_losses = None

    def _accuracy(self, prefix: str) -> dict[str, float]:
        """Over all processes, since it was last asked for."""
        if (counts := self._counts) is None:
            return {}
        own = [torch.as_tensor(n, device=self.args.device) for n in (counts.correct, counts.total)]
        correct, total = self.accelerator.reduce(torch.stack(own), "sum").tolist()
        self._counts = TokenCounts()
        if not total:
            warnings.warn(
                "fusestep: token_accuracy has counted no label, since it sees only those of the "
                "model's own loss",
                stacklevel=2,
            )
        return {f"{prefix}token_accuracy": correct / total} if total else {}

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log({**logs, **self._accuracy("")} if "loss" in logs else logs, *args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with all that `Trainer` adds.

    Examples:
        >>> import tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> config = transformers.T5Config(vocab_size=99, d_model=8, d_ff=8, num_layers=1)
        >>> model = transformers.T5ForConditionalGeneration(config)
        >>> arguments = transformers.Seq2SeqTrainingArguments(folder.name, use_cpu=True)
        >>> type(Seq2SeqTrainer(model, arguments).create_optimizer())
        <class 'fusestep.optim.adam.AdamW'>
        >>> folder.cleanup()
    """

    def _ignores_logits(self, prediction_loss_only: bool) -> bool:
        generates = self.args.predict_with_generate and self.label_smoother is None
        return prediction_loss_only or generates
