"""The trainers of transformers, on a patched model and `fusestep.AdamW`."""

from .optimizer import use_adamw
from .trainers import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer", "use_adamw"]
