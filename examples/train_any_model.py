"""Train a transformers model that torchft does not write, such as Qwen3.5 or Gemma 4, and save it.

    torchrun --nproc-per-node 8 examples/train_any_model.py my.toml OUT_DIR

model.source names the model. The same command resumes the run.
"""

import logging
import sys

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from torchft import Config, Trainer


class AnyModel(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(source)
        self.blocks = list(self.lm.get_decoder().layers)
        self.cap = getattr(self.lm.config.get_text_config(), "final_logit_softcapping", None)
        # Some models do more to their logits than `head` does. Find out now.
        with torch.no_grad():
            tokens = torch.arange(4)[None]
            ours, theirs = self.head(self.hidden(tokens)), self.lm(tokens).logits
        torch.testing.assert_close(ours, theirs.to(ours), msg="`head` does not give this model's logits")

    def forward(self, batch):
        """[tokens, width]. A causal model never looks at padding on the right, so it needs no mask."""
        hidden = self.hidden(pad_sequence(batch.tokens.split(batch.sequence_lengths), batch_first=True))
        return torch.cat([row[:length] for row, length in zip(hidden, batch.sequence_lengths, strict=True)])

    def hidden(self, tokens):
        return self.lm.base_model(input_ids=tokens, use_cache=False).last_hidden_state

    def head(self, hidden):
        logits = self.lm.get_output_embeddings()(hidden)
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


logging.basicConfig(level="INFO", format="%(message)s")
config, out = Config.from_toml(sys.argv[1]), sys.argv[2]
source = config.model.source

with Trainer(config, model=lambda: AnyModel(source), handle_signals=True) as trainer:
    trainer.fit()
    if trainer.state == "finished":
        lm = trainer.model.module.lm
        # All ranks take part, and rank 0 gets the whole weights.
        weights = get_model_state_dict(lm, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if trainer.rank == 0:
            # The model must stop at the end of a turn, and be served with the template that it has learned.
            own = lm.generation_config.eos_token_id
            stops = [*trainer.stop_ids, *(own if isinstance(own, list) else [own])]
            lm.generation_config.eos_token_id = [id_ for id_ in dict.fromkeys(stops) if id_ is not None]
            lm.save_pretrained(out, state_dict=weights)
            trainer.tokenizer.save(out)
