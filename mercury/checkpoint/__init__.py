"""Models on disk: Mercury's own exports, and the checkpoints of other model families.

config               `CheckpointConfig`: all that is known of a model but its weights and tokenizer
stored_config        how that is written to `config.json`
export               writing an export, and reading or updating its config
model_card           the `README.md` of an export
loading              opening any checkpoint
location             finding its files, in a folder or on the Hugging Face hub
tensors              copying its tensors into a model
training_checkpoint  reading what a run saves in order to resume
shards               tensors that several ranks write at once
training_summary     how an export's model was trained
draft_models         storing and loading a draft model
peft_adapters        reading a LoRA adapter in PEFT's format
other_layouts        choosing the family in whose layout a model can be written
transformers_export  writing it so, or writing its LoRA adapters for PEFT
families/            how the config and the tensors of each other family map to Mercury's
"""
