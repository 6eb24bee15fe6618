//! Which variant of each kernel a device runs.

use serde::{Deserialize, Serialize};
use wgpu::{Adapter, AdapterInfo, Backend, CooperativeMatrixProperties, CooperativeScalarType, DeviceType, Features};

use crate::plan::{MAX_SLICES, MAX_SPLITS, PAGE_TOKENS};
use crate::{Error, Result};

/// Holds a JSON object whose fields replace those of [`Tuning`], for work on the kernels.
const OVERRIDE: &str = "EMBERLINE_TUNING";

/// The sides of cooperative matrices, best first, with the bytes of workgroup memory that their kernels need.
const MATRIX_SIDES: [(u32, u32); 2] = [(16, 48 << 10), (8, 32 << 10)];

/// Each pair of `tile_outputs` and `thread_tokens`, with the bytes of workgroup memory that it needs in f32.
const TILES: [(usize, usize, usize); 3] = [(64, 4, 16 << 10), (64, 8, 16 << 10), (128, 8, 24 << 10)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tuning {
    /// The least width of a subgroup, or 0 to use none.
    pub subgroup_width: usize,
    /// Whether the driver may give a kernel subgroups of twice that width.
    pub may_double_width: bool,
    /// Multiplies quantised weights by 8-bit activations.
    pub integer_dot: bool,
    /// The side of a cooperative matrix, or 0 to use none.
    pub matrix_side: usize,
    /// Whether a prompt's attention uses the matrix units too. It needs a `matrix_side`.
    pub matrix_attention: bool,
    /// Whether a GEMM without matrix units uses integer dot products. It needs `integer_dot` too.
    pub integer_gemm: bool,
    /// Whether a float GEMM without matrix units multiplies in f16.
    pub half_gemm: bool,
    /// The outputs in a tile of a GEMM without matrix units.
    pub tile_outputs: usize,
    /// The tokens that each thread of a GEMM without matrix units takes.
    pub thread_tokens: usize,
    /// Whether timings choose the tile and the GEMVs' constants, and may leave integer dot products, f16 and matrix units unused.
    pub chooses_by_timing: bool,
    /// Converts subnormal f16 with integer arithmetic, for a GPU that flushes them to zero.
    pub emulates_subnormals: bool,
    /// Counts on the GPU the commands that have run, for a back end that does not report a failed one.
    pub counts_commands: bool,
    /// The most workgroup memory that a kernel may take.
    pub workgroup_bytes: usize,
    /// For row dot products: the least threads of a workgroup, the most that share some rows, how many rows they
    /// share, and the groups of a row that a thread loads at once.
    pub dot_threads: usize,
    pub dot_team: usize,
    pub dot_rows: usize,
    pub dot_depth: usize,
    /// The `dot_depth` of formats with under four bits a weight.
    pub narrow_dot_depth: usize,
    /// The grid for a list, whose length is not known when the commands are encoded.
    pub list_workgroups: usize,
    /// For row sums: the groups of columns in a workgroup, and the partial sums.
    pub sum_groups: usize,
    pub sum_slices: usize,
    pub attention_threads: usize,
    pub attention_tile: usize,
    pub attention_splits: usize,
    /// Enough to fill the bus, and few enough to leave room for a product.
    pub copy_workgroups: usize,
    /// Whether experts are guessed and prefetched, from RAM or disk, where the planner expects that to pay.
    pub guesses_experts: bool,
    /// How many of 100 guesses of an expert are made wrong, for timing a grown model, whose layers repeat and so guess too well.
    pub spoilt_guess_percent: usize,
}

impl Tuning {
    /// Needs nothing beyond core WebGPU.
    pub(crate) const BASELINE: Self = Self {
        subgroup_width: 0,
        may_double_width: false,
        integer_dot: false,
        matrix_side: 0,
        matrix_attention: false,
        integer_gemm: false,
        half_gemm: false,
        tile_outputs: TILES[0].0,
        thread_tokens: TILES[0].1,
        chooses_by_timing: false,
        emulates_subnormals: true,
        counts_commands: true,
        workgroup_bytes: 16 << 10,
        dot_threads: 64,
        dot_team: 128,
        dot_rows: 2,
        dot_depth: 3,
        narrow_dot_depth: 3,
        list_workgroups: 1024,
        sum_groups: 32,
        sum_slices: MAX_SLICES,
        attention_threads: 128,
        attention_tile: 32,
        attention_splits: 32,
        copy_workgroups: 32,
        guesses_experts: true,
        spoilt_guess_percent: 0,
    };

    /// For a device of `adapter` that has these features and limits.
    pub(super) fn for_device(adapter: &Adapter, features: Features, limits: &wgpu::Limits) -> Result<Self> {
        let tuning = Self::with_every_feature(adapter, features, limits);
        if let Ok(json) = std::env::var(OVERRIDE) {
            return tuning.overridden(&json).map_err(|reason| Error::InvalidInput(format!("{OVERRIDE}: {reason}")));
        }
        // A software adapter gains nothing by a GEMM that rounds its inputs, so there each must be asked for.
        let is_software = adapter.get_info().device_type == DeviceType::Cpu;
        Ok(if is_software { tuning.with_float_gemm() } else { tuning })
    }

    pub(super) fn with_every_feature(adapter: &Adapter, features: Features, limits: &wgpu::Limits) -> Self {
        Self::for_properties(&adapter.get_info(), features, limits, &adapter.cooperative_matrix_properties())
    }

    pub(super) fn for_properties(
        info: &AdapterInfo,
        features: Features,
        limits: &wgpu::Limits,
        matrices: &[CooperativeMatrixProperties],
    ) -> Self {
        let subgroups = features.contains(Features::SUBGROUP);
        let (least_width, most_width) = if subgroups { subgroup_widths(info) } else { (0, 0) };
        // The cooperative kernels number their threads by subgroup, so they must know what widths there can be.
        let cooperative = features.contains(Self::COOPERATIVE_FEATURES)
            && (1..=64).contains(&most_width)
            && most_width <= 2 * least_width;
        let has_side = |&(side, memory): &(u32, u32)| {
            limits.max_compute_workgroup_storage_size >= memory
                && matrices.iter().any(|it| {
                    [it.m_size, it.n_size, it.k_size] == [side; 3]
                        && (it.ab_type, it.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
                })
        };
        let workgroup_bytes = limits.max_compute_workgroup_storage_size as usize;
        let roomy = workgroup_bytes >= 32 << 10;
        Self {
            subgroup_width: least_width,
            may_double_width: most_width > least_width,
            integer_dot: has_integer_dot(info.backend, subgroups),
            matrix_side: MATRIX_SIDES.into_iter().find(has_side).filter(|_| cooperative).map_or(0, |it| it.0 as usize),
            matrix_attention: true,
            integer_gemm: has_integer_dot(info.backend, subgroups),
            half_gemm: features.contains(Features::SHADER_F16),
            chooses_by_timing: info.device_type != DeviceType::Cpu,
            emulates_subnormals: false,
            counts_commands: needs_counting(info),
            workgroup_bytes,
            attention_threads: if roomy { 256 } else { Self::BASELINE.attention_threads },
            attention_tile: if roomy { 64 } else { Self::BASELINE.attention_tile },
            ..Self::BASELINE
        }
    }

    const COOPERATIVE_FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);

    pub(super) fn features(&self) -> Features {
        let needed = |wanted: bool, features| if wanted { features } else { Features::empty() };
        needed(self.subgroup_width > 0, Features::SUBGROUP)
            | needed(self.half_gemm, Features::SHADER_F16)
            | needed(self.matrix_side > 0, Self::COOPERATIVE_FEATURES)
    }

    /// The same, with GEMMs in f32 alone.
    pub(crate) fn with_float_gemm(self) -> Self {
        Self { matrix_side: 0, integer_gemm: false, half_gemm: false, ..self }
    }

    /// The same, with each tile that the device has room for.
    pub(super) fn with_each_tile(self) -> impl Iterator<Item = Self> {
        let fitting = TILES.into_iter().filter(move |&(.., bytes)| bytes <= self.workgroup_bytes);
        fitting.map(move |(tile_outputs, thread_tokens, _)| Self { tile_outputs, thread_tokens, ..self })
    }

    pub(crate) fn attends_on_matrices(&self) -> bool {
        self.matrix_side > 0 && self.matrix_attention
    }

    /// Whether the input of a GEMM is in f16, with a scale for each token.
    pub(crate) fn has_half_inputs(&self) -> bool {
        self.matrix_side > 0 || self.has_byte_inputs() || self.half_gemm
    }

    /// Whether the input of a GEMM is in 8 bits too.
    pub(crate) fn has_byte_inputs(&self) -> bool {
        self.matrix_side == 0 && self.integer_dot && self.integer_gemm
    }

    /// Whether a GEMM sums some of its products in f16.
    pub(crate) fn sums_in_halves(&self) -> bool {
        self.matrix_side == 0 && self.half_gemm
    }

    /// The shaders run without bounds checks, so this admits only values that they are written for.
    pub(super) fn overridden(&self, json: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let mut fields: serde_json::Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        fields.extend(serde_json::from_str::<serde_json::Map<_, _>>(json)?);
        let new: Self = serde_json::from_value(fields.into())?;
        let power = |value: usize, least, most| value.is_power_of_two() && (least..=most).contains(&value);
        let valid = [0, self.subgroup_width].contains(&new.subgroup_width)
            && (new.matrix_side == 0 || (new.matrix_side == self.matrix_side && new.subgroup_width > 0))
            && (new.may_double_width || !self.may_double_width)
            && (self.half_gemm || !new.half_gemm)
            && new.with_each_tile().any(|it| it == new)
            && new.workgroup_bytes <= self.workgroup_bytes
            && power(new.dot_threads, 64, 256)
            && power(new.dot_team, 4, 256)
            && power(new.dot_rows, 2, 4)
            && (1..=16).contains(&new.dot_depth)
            && (1..=16).contains(&new.narrow_dot_depth)
            && (1..=65535).contains(&new.list_workgroups)
            && power(new.sum_groups, 4, 64)
            && (1..=MAX_SLICES).contains(&new.sum_slices)
            && power(new.attention_threads, 64, 256)
            && power(new.attention_tile, 8, PAGE_TOKENS)
            && (1..=MAX_SPLITS).contains(&new.attention_splits)
            && (1..=1024).contains(&new.copy_workgroups)
            && new.spoilt_guess_percent <= 100;
        if valid { Ok(new) } else { Err("a value is out of range for this device".into()) }
    }
}

/// The least and the greatest. wgpu gives one range for all of Metal, but Apple's own GPUs have one width.
fn subgroup_widths(info: &AdapterInfo) -> (usize, usize) {
    if info.backend == Backend::Metal && info.name.starts_with("Apple M") {
        (32, 32)
    } else {
        (info.subgroup_min_size as usize, info.subgroup_max_size as usize)
    }
}

/// Metal emulates it, and so does FXC, which is what DX12 has when it has no subgroups.
fn has_integer_dot(backend: Backend, subgroups: bool) -> bool {
    backend == Backend::Vulkan || (backend == Backend::Dx12 && subgroups)
}

/// Vulkan and Direct3D report failed work as a lost device. A software adapter counts as Metal does, at no cost that
/// shows, so that machines with no GPU test the counting.
fn needs_counting(info: &AdapterInfo) -> bool {
    !matches!(info.backend, Backend::Vulkan | Backend::Dx12) || info.device_type == DeviceType::Cpu
}

#[test]
fn commands_are_counted_where_a_failure_would_go_unreported() {
    let counts = |backend| needs_counting(&AdapterInfo::new(DeviceType::IntegratedGpu, backend));
    assert_eq!([Backend::Metal, Backend::Vulkan, Backend::Dx12].map(counts), [true, false, false]);
}

#[test]
fn each_vendors_properties_offer_its_kernels() {
    let offer = |(name, backend): (&str, Backend), [least, most]: [u32; 2], features, shapes: &[[u32; 3]]| {
        let info = AdapterInfo::new(DeviceType::DiscreteGpu, backend);
        let info = AdapterInfo { name: name.into(), subgroup_min_size: least, subgroup_max_size: most, ..info };
        let memory = if backend == Backend::Vulkan { 48 << 10 } else { 32 << 10 };
        let limits = wgpu::Limits { max_compute_workgroup_storage_size: memory, ..wgpu::Limits::default() };
        let matrix = |&[m_size, n_size, k_size]: &[u32; 3]| {
            let (ab_type, cr_type) = (CooperativeScalarType::F16, CooperativeScalarType::F32);
            CooperativeMatrixProperties { m_size, n_size, k_size, ab_type, cr_type, saturating_accumulation: false }
        };
        let it = Tuning::for_properties(&info, features, &limits, &shapes.iter().map(matrix).collect::<Vec<_>>());
        assert!(it.chooses_by_timing);
        (it.subgroup_width, it.matrix_side, it.attends_on_matrices(), it.integer_gemm, it.half_gemm)
    };
    let (vulkan, halves) = (|name| (name, Backend::Vulkan), Features::SUBGROUP | Features::SHADER_F16);
    let all = halves | Tuning::COOPERATIVE_FEATURES;
    assert_eq!(offer(vulkan("Ada"), [32, 32], all, &[[16, 8, 16], [16; 3]]), (32, 16, true, true, true));
    assert_eq!(offer(vulkan("Pascal"), [32, 32], Features::SUBGROUP, &[]), (32, 0, false, true, false));
    assert_eq!(offer(vulkan("RDNA2"), [32, 64], halves, &[]), (32, 0, false, true, true));
    assert_eq!(offer(vulkan("RDNA3"), [32, 64], all, &[[16; 3]]), (32, 16, true, true, true));
    assert_eq!(offer(vulkan("Alchemist"), [8, 32], all, &[[8, 8, 16]]), (8, 0, false, true, true));
    assert_eq!(offer(vulkan("Battlemage"), [16, 32], all, &[[8, 16, 16]]), (16, 0, false, true, true));
    assert_eq!(offer(("Apple M2", Backend::Metal), [4, 64], all, &[[8; 3]]), (32, 8, true, false, true));
    assert_eq!(offer(("Radeon Pro", Backend::Metal), [4, 64], all, &[[8; 3]]), (4, 0, false, false, true));
    assert_eq!(offer(("With FXC", Backend::Dx12), [32, 64], Features::empty(), &[]), (0, 0, false, false, false));
}

#[test]
fn integer_dot_products_are_not_used_where_they_are_emulated() {
    assert!(!has_integer_dot(Backend::Metal, true) && !has_integer_dot(Backend::Dx12, false));
    assert!(has_integer_dot(Backend::Vulkan, false) && has_integer_dot(Backend::Dx12, true));
}
