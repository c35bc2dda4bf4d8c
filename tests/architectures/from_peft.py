"""Adapters and learned prompts on frozen models."""

from functools import partial

from architectures import from_transformers as base
from architectures.from_transformers import causal, hugging_face


def adapted(build, method, task, **config):
    import peft

    return peft.get_peft_model(build(), getattr(peft, method)(task_type=task, **config))


lora = partial(adapted, method="LoraConfig", r=2, lora_dropout=0.1)
prompted = partial(adapted, task="CAUSAL_LM", num_virtual_tokens=3)

ARCHITECTURES = {
    "lora": causal(partial(lora, base.llama, task="CAUSAL_LM", target_modules="all-linear")),
    "dora_with_head": hugging_face(
        partial(lora, base.bert, task="SEQ_CLS", use_dora=True), base.labelled_text
    ),
    "ia3": hugging_face(
        partial(adapted, base.t5, "IA3Config", "SEQ_2_SEQ_LM"), base.text_pair, items=base.labels
    ),
    # The first word is scored too, since it is predicted from the prompt.
    "prompt_tuning": causal(partial(prompted, base.gpt2, "PromptTuningConfig"), items=base.labels),
    "prefix_tuning": causal(partial(prompted, base.llama, "PrefixTuningConfig")),
}
