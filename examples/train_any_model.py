"""Train a transformers model of a family that torchft does not write, and save it.

    torchrun --nproc-per-node 8 examples/train_any_model.py my.toml OUT_DIR

model.source names the model. With an [adapter] section, OUT_DIR gets a PEFT adapter, and without one the
whole model. The same command resumes the run.
"""

import json
import logging
import re
import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.utils.rnn import pad_sequence

from torchft import Config, Trainer

PROCESSOR_FILES = "*processor_config.json"  # how a model with towers reads images and sound


class AnyModel(nn.Module):
    """The text model of a transformers model, with what the Trainer asks of a module."""

    def __init__(self, source, revision):
        super().__init__()
        # The class that the source names, since AutoModelForCausalLM leaves out some models' towers.
        [name, *_] = transformers.AutoConfig.from_pretrained(source, revision=revision).architectures or [""]
        model_class = getattr(transformers, name, transformers.AutoModelForCausalLM)
        self.lm = model_class.from_pretrained(source, revision=revision)
        decoder = self.lm.get_decoder()
        self.blocks = list(max((x for x in decoder.modules() if isinstance(x, nn.ModuleList)), key=len))
        self.cap = getattr(self.lm.config.get_text_config(), "final_logit_softcapping", None)

        # Some models do more to their logits than `head` does. Find out now.
        with torch.no_grad():
            tokens = torch.arange(4)[None]
            ours, theirs = self.head(self.hidden(tokens)), self.lm(input_ids=tokens).logits
        torch.testing.assert_close(ours, theirs.to(ours), msg="`head` does not give this model's logits")

        # Text never reaches the towers. In a plain dict they wait on the host, untouched, to be saved.
        base = self.lm.base_model
        beside_decoder = base.named_children() if decoder in base.children() else []
        self.towers = {name: part for name, part in beside_decoder if part is not decoder}
        for name in self.towers:
            delattr(base, name)

    def forward(self, batch):
        """[tokens, width]. A causal model never looks at padding on the right, so it needs no mask."""
        hidden = self.hidden(pad_sequence(batch.tokens.split(batch.sequence_lengths), batch_first=True))
        return torch.cat([row[:length] for row, length in zip(hidden, batch.sequence_lengths, strict=True)])

    def hidden(self, tokens):
        return self.lm.get_decoder()(input_ids=tokens, use_cache=False).last_hidden_state

    def head(self, hidden):
        logits = self.lm.get_output_embeddings()(hidden)
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def save_adapter(lm, weights, config, out):
    """Write the adapter's `weights` as PEFT's files. Its base is the source, with any towers."""
    layers = {name: x for name, x in lm.named_modules() if getattr(x, "lora_A", None) is not None}
    ranks = {name: layer.lora_A.shape[0] for name, layer in layers.items()}
    # PEFT scales by alpha / rank, so these alphas also stand for adapter.rslora.
    alphas = {name: layer.lora_scale * ranks[name] for name, layer in layers.items()}
    rank, alpha = config.adapter.rank, config.adapter.alpha
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.model.source,
        "revision": config.model.revision,
        "target_modules": list(layers),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(name): own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {re.escape(name): own for name, own in alphas.items() if own != alpha},
        "lora_dropout": config.adapter.dropout,
        "use_dora": config.adapter.dora,
    }
    (out / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    tensors = {
        f"base_model.model.{name}{'_vector' if name.endswith('magnitude') else '.weight'}": weight
        for name, weight in weights.items()
    }
    save_file(tensors, out / "adapter_model.safetensors", {"format": "pt"})
    lm.generation_config.save_pretrained(out)


def save(trainer, out):
    """Save the adapter or the whole model, with its tokenizer. All ranks take part, and rank 0 writes."""
    config, model = trainer.config, trainer.model.module
    lm = model.lm
    if config.adapter:
        weights = {
            name: x.detach().full_tensor().cpu() for name, x in lm.named_parameters() if x.requires_grad
        }
    else:
        for name, tower in model.towers.items():
            setattr(lm.base_model, name, tower)
        weights = get_model_state_dict(lm, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if trainer.rank != 0:
        return

    # The model must stop at the end of a turn, and be served with the template that it has learned.
    trainer.tokenizer.save(out)
    own = lm.generation_config.eos_token_id
    stops = [*trainer.stop_ids, *(own if isinstance(own, list) else [own])]
    lm.generation_config.eos_token_id = [id_ for id_ in dict.fromkeys(stops) if id_ is not None]
    if config.adapter:
        save_adapter(lm, weights, config, out)
    else:
        lm.save_pretrained(out, state_dict=weights)
    if model.towers:
        folder = config.model.source
        if not Path(folder).is_dir():
            folder = snapshot_download(folder, revision=config.model.revision, allow_patterns=PROCESSOR_FILES)
        for file in Path(folder).glob(PROCESSOR_FILES):
            shutil.copyfile(file, out / file.name)


logging.basicConfig(level="INFO", format="%(message)s")
config = Config.from_toml(sys.argv[1])
source, revision = config.model.source, config.model.revision

with Trainer(config, model=lambda: AnyModel(source, revision), handle_signals=True) as trainer:
    trainer.fit()
    if trainer.state == "finished":
        save(trainer, Path(sys.argv[2]))
