"""The settings of a run. `conf/` holds their defaults and says what each does."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from mercury.data.source import DataConfig
from mercury.diffusion.losses import DefaultLoss, Loss, loss_from_dict
from mercury.errors import MercuryError
from mercury.evaluation.rewards import Reward, TaskReward, reward_from_dict
from mercury.model.config import MoEConfig
from mercury.schema import (
    ByteSize,
    Checked,
    Count,
    Duration,
    Fraction,
    Index,
    NonNegative,
    Positive,
    Range,
    build,
    given,
)

# Each limit on a run's length, and the field of `length.Totals` that it applies to.
LIMITS = {"max_steps": "steps", "max_tokens": "tokens", "max_flops": "flops", "max_time": "seconds"}


@dataclass(frozen=True)
class OptimizerConfig(Checked):
    """Sets the optimizer, the learning-rate schedule, clipping and the EMA of the weights."""

    name: Literal["adamw", "muon"] = "muon"
    lr: Positive | None = None
    muon_lr: Positive | None = None
    default_lr_scale: Positive = 1.0
    betas: tuple[Fraction, ...] = (0.9, 0.95)
    weight_decay: NonNegative = 0.01
    warmup_steps: Index = 50
    decay_share: Annotated[float, Range(0, 1)] = 0.6
    clip_norm: Positive | None = 1.0
    ema_decay: Fraction = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.betas) != 2:
            raise MercuryError(f"optimizer.betas must be two numbers, got {list(self.betas)}")
        if self.name != "muon" and self.muon_lr is not None:
            raise MercuryError("optimizer.muon_lr goes with optimizer=muon, and only with it")

    def peak_lr(self, num_parameters: int) -> float:
        """Return AdamW's rate. Its default is a rule of thumb: 3e-3 at 1M, and 1.4e-5 at 8B."""
        return self.lr or self.default_lr_scale * 3e-3 * min(1e6 / num_parameters, 1) ** 0.6

    def peak_matrix_lr(self, num_parameters: int) -> float:
        """Return the rate for the matrices inside the layers."""
        lr = self.peak_lr(num_parameters)
        if self.name == "muon":
            return self.muon_lr or lr * 4 / 3
        return lr


@dataclass(frozen=True)
class BalanceConfig(Checked):
    """Sets how strongly a mixture's experts are pushed towards an even load."""

    loss_weight: NonNegative = 0.0
    z_weight: NonNegative = 0.0
    bias_rate: NonNegative = 0.0


_BALANCE_DEFAULTS = {
    "softmax": {"loss_weight": 0.1, "z_weight": 0.001},
    "sigmoid": {"loss_weight": 0.1, "bias_rate": 0.001},
}


def balance_for(moe: MoEConfig | None, chosen: Mapping[str, Any]) -> BalanceConfig:
    """Return the router's defaults, overridden by `chosen`, which must apply to that router."""
    defaults = _BALANCE_DEFAULTS[moe.router] if moe else {}
    config = build(BalanceConfig, {**defaults, **given(chosen)}, "balance.")
    if unused := given(chosen).keys() - defaults.keys():
        cause = f"model.moe.router={moe.router}" if moe else "a model that has no experts"
        raise MercuryError(f"balance.{min(unused)} has no effect with {cause}")
    return config


@dataclass(frozen=True)
class LoraConfig(Checked):
    """Sets the LoRA adapters, which are trained in place of the model's weights."""

    rank: Count | None = None  # None trains every weight.
    alpha: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha and not self.rank:
            raise MercuryError("lora.alpha has no effect without lora.rank")

    @property
    def scale(self) -> float:
        """The factor on each adapter's output, which is 1 unless `alpha` is given."""
        return self.alpha / self.rank if self.alpha and self.rank else 1.0


@dataclass(frozen=True)
class DrafterConfig(Checked):
    """Sets the drafter: adapters for the noisy stream of a model that is otherwise frozen."""

    rank: Count | None = None  # None trains the clean stream too.


@dataclass(frozen=True)
class BlockDrafterSettings(Checked):
    """Sets the block drafter: a small separate model that drafts for a frozen `init_from`."""

    layers: Count | None = None  # None trains no block drafter.
    mlp_width: Count | None = None
    target_layers: tuple[Index, ...] | None = None
    vocabulary: Count | None = 4096
    correction_rank: Count | None = 128
    label_temperature: NonNegative = 0.5
    blocks_per_row: Count = 256
    quantize: Literal["fp8", "int8"] | None = None
    store_states: bool | None = None


@dataclass(frozen=True)
class TeacherConfig(Checked):
    """Says how `init_from` decodes the replies that are trained on.

    The name of a run's stored replies is a hash of this class's `repr`.
    """

    sampler: str | None = None  # None trains on the data itself.
    refinement_steps: Count | None = None  # None allows a pass for each token.
    temperature: NonNegative | None = None
    top_p: Annotated[float, Range(0, 1, "(]")] | None = None
    revision: Annotated[float, Range(0, 1)] | None = None
    max_tokens: Count | None = None


@dataclass(frozen=True)
class RLConfig(Checked):
    """Sets reinforcement learning, in which a step's rows are the model's own graded replies."""

    likelihood: Literal["grpo", "espo"] | None = None  # None trains on data.
    group_size: Annotated[int, Range(2)] = 8
    temperature: Positive = 1.0
    sampler: str | None = None
    advantage: Literal["standardised", "leave_one_out"] = "standardised"
    negative_weight: Annotated[float, Range(0, 1)] | None = None
    steps_per_round: Count = 1
    clip: Positive = 0.2
    kl_weight: NonNegative = 0.0
    noise_samples: Count = 2
    other_stream_weight: NonNegative = 0.1
    speed_weight: NonNegative = 0.0
    questions: Count = 20000

    @property
    def weight_of_negatives(self) -> float:
        """A lower bound can fall though the likelihood does not, so by default ESPO lowers none."""
        default = 0.0 if self.likelihood == "espo" else 1.0
        return default if self.negative_weight is None else self.negative_weight

    @property
    def rows_per_rollout(self) -> int:
        """A rollout is laid out once for each draw of masks. Any other row is laid out once."""
        return self.noise_samples if self.likelihood == "espo" else 1


@dataclass(frozen=True)
class TrainerConfig(Checked):
    """Says how long a run is, what it runs on, and how often it logs, validates and saves."""

    # A run ends at the first of these limits that it reaches.
    max_steps: Count | None = None
    max_tokens: Positive | None = None
    max_flops: Positive | None = None
    max_time: Duration | None = None
    strategy: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    devices: Count | None = 1  # This is for each node. `cluster.resolve_devices` replaces None.
    num_nodes: Count = 1
    zero_stage: Annotated[int, Range(1, 3)] | None = None
    expert_parallel: Count = 1
    compile: bool = False
    # `sizing.Sizing` replaces None, and `cluster.resolve_devices` replaces "auto".
    accumulate_grad_batches: Count | None = None
    micro_batch_tokens: Count = 16384
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    device_memory: ByteSize | None = None  # None is that of the device.
    timeout_minutes: Positive = 30.0
    gradient_checkpointing: bool = False
    log_every_n_steps: Count = 10
    val_every_n_steps: Count = 500
    checkpoint_every_n_steps: Count = 100
    keep_checkpoints: Count | None = None  # None keeps `last.ckpt` alone.
    val_rows: Index = 256
    val_monte_carlo_error: Annotated[float, Range(1e-4)] = 0.02  # of `val/bound`, in nats per token
    val_samples: Index = 2
    val_questions: Count = 100
    enable_progress_bar: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.limits:
            raise MercuryError("give trainer.max_steps, max_tokens, max_flops or max_time")
        if (self.strategy == "deepspeed") != (self.zero_stage is not None):
            raise MercuryError("trainer.zero_stage goes with trainer=deepspeed, which needs one")
        if self.expert_parallel > 1 and self.strategy != "fsdp":
            raise MercuryError("trainer.expert_parallel needs trainer=fsdp")
        if self.devices and self.world_size % self.expert_parallel:
            raise MercuryError(
                f"trainer.expert_parallel ({self.expert_parallel}) must divide the run's"
                f" {self.world_size} devices"
            )
        if self.compile and self.zero_stage == 3:
            raise MercuryError(
                "trainer.compile cannot trace ZeRO-3's gathering; use zero_stage=2 or trainer=fsdp"
            )

    @property
    def limits(self) -> dict[str, float]:
        """The limits on the run's length that are set, by their names."""
        return given({name: getattr(self, name) for name in LIMITS})

    @property
    def world_size(self) -> int:
        return (self.devices or 1) * self.num_nodes

    @property
    def is_mixed(self) -> bool:
        return self.precision == "bf16-mixed"

    @property
    def shards_weights(self) -> bool:
        return self.strategy == "fsdp" or self.zero_stage == 3


@dataclass(frozen=True)
class LoggerConfig(Checked):
    """Says where the metrics go, besides the CSV file that is always written."""

    name: Literal["csv", "wandb"] = "csv"
    project: str | None = None
    entity: str | None = None
    offline: bool = False


@dataclass(frozen=True)
class RunConfig(Checked):
    """Holds all the settings of a run. `checkpointing.recipe` lists those that a resume repeats."""

    run_dir: str
    data: DataConfig
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    drafter: DrafterConfig = field(default_factory=DrafterConfig)
    block_drafter: BlockDrafterSettings = field(default_factory=BlockDrafterSettings)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    rl: RLConfig = field(default_factory=RLConfig)
    reward: dict[str, Any] = field(default_factory=dict)  # This holds its name and its options.
    task: dict[str, Any] | None = None  # It is scored at each validation.
    loss: dict[str, Any] = field(default_factory=dict)  # This holds its name and its options.
    seed: Annotated[int, Range(0, 2**32, "[)")] = 0
    dropout: Annotated[float, Range(0, 1, "[)")] = 0.0
    device: str = "auto"
    init_from: str | None = None
    mask_token_id: Index | None = None
    attention: Literal["full", "block"] | None = None
    # These are the options of a plugin model family, with which `init_from` is loaded.
    family_options: dict[str, Any] = field(default_factory=dict)
    # Whatever is None or absent below comes from `init_from`, or else has its usual default.
    noise: Literal["absorbing", "uniform"] | None = None
    block_size: Count | None = None
    model: dict[str, Any] = field(default_factory=dict)
    schedule: dict[str, Any] = field(default_factory=dict)
    objective: dict[str, Any] = field(default_factory=dict)
    balance: dict[str, Any] = field(default_factory=dict)
    decoding: dict[str, Any] = field(default_factory=dict)
    # For reports: the command's choice in each config group, and the keys that it set itself.
    choices: dict[str, Any] = field(default_factory=dict)
    typed: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rl.likelihood:
            self._check_rl()
        elif self.rl != RLConfig() or self.build_reward() != TaskReward():
            raise MercuryError("the options of rl and reward have no effect without experiment=rl")
        elif self.data.path is None and self.data.generator is None:
            raise MercuryError("data.path is required (or try experiment=quickstart)")
        self.build_loss()  # A wrong name or option is refused before any work is done.
        if self.data.batch_size % self.micro_batches_per_step:
            raise MercuryError(
                f"data.batch_size ({self.data.batch_size}) must be a multiple of trainer.devices"
                " x trainer.num_nodes x trainer.accumulate_grad_batches"
                f" ({self.micro_batches_per_step})"
            )
        if self.init_from == "":
            raise MercuryError("init_from is required: give a folder or a hub id")
        if self.freezes_weights and not self.init_from:
            name = "lora" if self.lora.rank else "drafter"
            raise MercuryError(f"{name}.rank adapts a trained model; give one as init_from")
        if self.drafter.rank and (self.lora.rank or given(self.balance)):
            name = "lora.rank" if self.lora.rank else "balance"
            raise MercuryError(f"{name} would change the clean stream, which drafter.rank freezes")
        if self.teacher.sampler is None and self.teacher != TeacherConfig():
            raise MercuryError("the teacher's options have no effect without teacher.sampler")
        if self.teacher.sampler and not self.init_from:
            raise MercuryError("the teacher is a trained model; give one as init_from")
        if self.teacher.sampler and self.data.fim_share:
            raise MercuryError("data.fim_share has no effect on a teacher's replies")
        if self.init_from and self.data.vocab_size:
            raise MercuryError(
                "data.vocab_size sizes a new tokenizer, and init_from brings its own"
            )
        if self.mask_token_id is not None and not self.init_from:
            raise MercuryError("mask_token_id is for init_from; a new model adds its own mask")
        if self.attention and not self.init_from:
            raise MercuryError("attention is for init_from; a new model's follows its objective")
        if self.family_options and not self.init_from:
            raise MercuryError(f"{min(self.family_options)} is for loading init_from; give one")
        if self.block_drafter.layers:
            self._check_block_drafter()
        elif self.block_drafter != BlockDrafterSettings():
            raise MercuryError(
                "block_drafter's options have no effect without block_drafter.layers"
            )

    def _check_rl(self) -> None:
        if not self.init_from:
            raise MercuryError("init_from is required: RL improves a trained model")
        if self.task is None:
            raise MercuryError("RL needs a task to reward, such as task=countdown")
        self.build_reward()
        if self.data.batch_size % self.rl.group_size:
            raise MercuryError(
                f"data.batch_size ({self.data.batch_size}) counts rollouts, and must be a multiple"
                f" of rl.group_size ({self.rl.group_size})"
            )
        if self.rl.likelihood == "grpo" and self.rl.noise_samples != RLConfig.noise_samples:
            raise MercuryError("rl.noise_samples has no effect with rl.likelihood=grpo")
        of_other_runs = {
            "teacher.sampler": self.teacher.sampler,
            "drafter.rank": self.drafter.rank,
            "block_drafter.layers": self.block_drafter.layers,
            "loss": not isinstance(self.build_loss(), DefaultLoss),
            "objective": given(self.objective),
            "dropout": self.dropout,
            "data.columns": given(asdict(self.data.columns)),
            "data.validation_path": self.data.validation_path,
            "data.fim_share": self.data.fim_share,
            "data.prompt_dropout": self.data.prompt_dropout,
        }
        for name, value in of_other_runs.items():
            if value:
                raise MercuryError(f"{name} cannot go with RL")

    def _check_block_drafter(self) -> None:
        if not self.teacher.sampler:
            raise MercuryError(
                "a block drafter learns from its target's replies; set teacher.sampler"
            )
        of_a_whole_model = {
            "lora.rank": self.lora.rank,
            "drafter.rank": self.drafter.rank,
            "noise": self.noise,
            "data.prompt_dropout": self.data.prompt_dropout,
            "task": self.task,
            "loss": not isinstance(self.build_loss(), DefaultLoss),
            "balance": given(self.balance),
            "objective": given(self.objective),
            "model": given(self.model),
        }
        for name, value in of_a_whole_model.items():
            if value:
                raise MercuryError(f"{name} has no effect on a block drafter")

    @property
    def freezes_weights(self) -> bool:
        return bool(self.lora.rank or self.drafter.rank)

    @property
    def micro_batches_per_step(self) -> int:
        return self.trainer.world_size * (self.trainer.accumulate_grad_batches or 1)

    def with_trainer(self, **changes: Any) -> "RunConfig":
        return replace(self, trainer=replace(self.trainer, **changes))

    def build_reward(self) -> Reward:
        return reward_from_dict(self.reward)

    def build_loss(self) -> Loss:
        return loss_from_dict(self.loss)
