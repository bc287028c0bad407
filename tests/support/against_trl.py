"""Training with torchft and with TRL on the same tokens, to compare their gradients."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import post_training as data
from torchft import Trainer

# TRL counts all that the template puts after the reply, so this one puts nothing after the terminator.
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


def write_model(folder):
    data.write_stopping_model(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def train_ours(tmp_path, source, records, overrides, **options):
    """The steps' metrics, each update's gradients, and the starting weights."""
    settings = {
        "data.shuffle": False,
        "train.global_batch_size": len(records),
        "train.micro_batch_tokens": 90,
    }
    config = data.small_config(tmp_path / "run", source, data.PLAIN_SGD | settings | overrides)
    gradients = data.Gradients()
    with Trainer(config, train_data=records, optimizer=gradients, **options) as trainer:
        gradients.model = trainer.model
        start = {name: data.whole(x) for name, x in trainer.model.named_parameters() if x.requires_grad}
        return list(trainer.steps()), gradients.updates, start


def update(model, loss, gradients, lr):
    """Compare the gradients, take the step, and give the loss."""
    loss.backward()
    trained = {our_name(name): x for name, x in model.named_parameters() if x.requires_grad}
    assert trained.keys() == gradients.keys()
    for name, weight in trained.items():
        assert (gradients[name] - weight.grad).norm() <= 1e-4 * weight.grad.norm(), name
        weight.data -= lr * gradients[name]  # ours, so that the two sets of weights cannot drift apart
        weight.grad = None
    return loss.item()


def our_name(name):
    return name.removeprefix("base_model.model.").removesuffix(".default.weight")


def as_turns(records):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    return [
        {key: [{"role": roles[key], "content": x}] if key in roles else x for key, x in record.items()}
        for record in records
    ]


def trl_trainer(name, tmp_path, source, records, settings, **options):
    import trl
    from datasets import Dataset

    return getattr(trl, f"{name}Trainer")(
        model=AutoModelForCausalLM.from_pretrained(source),
        args=getattr(trl, f"{name}Config")(str(tmp_path / "trl"), **ON_CPU, **settings),
        train_dataset=Dataset.from_list(as_turns(records)),
        processing_class=AutoTokenizer.from_pretrained(source),
        **options,
    )
