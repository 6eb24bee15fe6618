//! Makes buffers for a kernel, runs it, and reads them back.

use std::cell::RefCell;

use bytemuck::Pod;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::Result;
use crate::format::block::{self, Format, GROUP};
use crate::gpu::kernels::{BatchRecord, Epilogue, FloatRows, GpuRows, Input, Kernels, RowRecord, Tokens, Transform};
use crate::gpu::{Allocation, Binding, Call, Command, CommandList, Extent, Gpu, Parameters, Tuning};
use crate::plan::{ALIGNMENT, GEMV_TOKENS, MAX_SEGMENTS, PITCH, RowLayout};

/// Rows of floats.
pub(crate) type Table = Vec<Vec<f32>>;

/// Its buffers last as long as it does.
pub(crate) struct Bench<'a> {
    pub gpu: &'a Gpu,
    pub tuning: Tuning,
    pub rng: RefCell<Pcg64>,
    allocations: RefCell<Vec<Allocation>>,
}

impl<'a> Bench<'a> {
    pub(crate) fn new(gpu: &'a Gpu, tuning: Tuning) -> Self {
        Self { gpu, tuning, rng: Pcg64::seed_from_u64(1).into(), allocations: RefCell::default() }
    }

    pub(crate) fn zeros(&self, words: usize) -> Result<Binding> {
        let allocation = self.gpu.allocate(4 * words)?;
        let binding = allocation.binding();
        self.allocations.borrow_mut().push(allocation);
        Ok(binding)
    }

    pub(crate) fn buffer<T: Pod>(&self, values: &[T]) -> Result<Binding> {
        let binding = self.zeros(size_of_val(values) / 4)?;
        self.gpu.write(&binding, bytemuck::cast_slice(values)).map(|()| binding)
    }

    pub(crate) fn kernels(&self, position: usize, tokens: usize) -> Result<Kernels<'_>> {
        self.kernels_for(BatchRecord::new(position, tokens), tokens)
    }

    /// For one of several passes that each take so many rows of some sequences. Their states lie in their pool backwards.
    /// `complete` gets the number of a sequence and one of its rows, and may add to that.
    pub(super) fn kernels_in_pass(
        &self,
        segments: &[usize],
        pass: usize,
        complete: impl Fn(usize, RowRecord) -> RowRecord,
    ) -> Result<(Kernels<'_>, Extent)> {
        let mut batch = BatchRecord::new(0, 0);
        batch.clear();
        for (sequence, &rows) in segments.iter().enumerate() {
            let state = (segments.len() - 1 - sequence) as u32;
            let row = |position: usize| RowRecord { position: position as u32, state, ..RowRecord::default() };
            batch.push((pass * rows..(pass + 1) * rows).map(|position| complete(sequence, row(position))));
        }
        let extent = Extent { segments: segments.iter().copied().collect(), ..Extent::default() };
        Ok((self.kernels_for(batch, extent.tokens())?, extent))
    }

    pub(super) fn kernels_for(&self, batch: BatchRecord, tokens: usize) -> Result<Kernels<'_>> {
        let tokens = if tokens <= GEMV_TOKENS { Tokens::Few(tokens.next_power_of_two()) } else { Tokens::Many(tokens) };
        Ok(Kernels { tuning: &self.tuning, tokens, batch: self.buffer(&[batch])? })
    }

    pub(crate) fn input(&self, tokens: usize, columns: usize) -> Result<Input> {
        let pitch = columns.next_multiple_of(PITCH);
        let gemv_values = tokens.min(MAX_SEGMENTS).next_power_of_two() * pitch;
        let (values, quants) = (self.zeros(tokens * pitch)?, self.zeros(gemv_values / 4)?);
        Ok(Input { values, planes: self.zeros(gemv_values)?, quants, scales: self.zeros(tokens + gemv_values)? })
    }

    /// Rows with NaN between them, which no kernel may let in.
    pub(crate) fn source(&self, rows: &[Vec<f32>]) -> Result<FloatRows> {
        let (columns, pitch) = (rows[0].len(), rows[0].len().next_multiple_of(4));
        let padded = rows.iter().flat_map(|row| row.iter().copied().chain([f32::NAN; 3]).take(pitch));
        Ok(FloatRows { rows: self.buffer(&padded.collect::<Vec<_>>())?, columns, pitch })
    }

    pub(super) fn link(&self, commands: Vec<Command>) -> Result<CommandList> {
        let parameters = self.zeros(commands.len() * ALIGNMENT / 4)?;
        Ok(self.gpu.link(vec![commands], &mut Parameters::new(parameters))?.remove(0))
    }

    pub(crate) fn run(&self, tokens: usize, calls: impl IntoIterator<Item = Call>) -> Result<()> {
        self.run_over(&Extent::of(tokens), calls)
    }

    pub(super) fn run_over(&self, extent: &Extent, calls: impl IntoIterator<Item = Call>) -> Result<()> {
        let command_list = self.link(calls.into_iter().map(Command::from).collect())?;
        self.gpu.submit([command_list.encode(self.gpu, extent, None)]).map(drop)
    }

    pub(crate) fn read(&self, source: &FloatRows, tokens: usize) -> Result<Table> {
        let values = self.gpu.read::<f32>(&source.rows)?;
        Ok(values.chunks(source.pitch).take(tokens).map(|row| row[..source.columns].to_vec()).collect())
    }

    pub(crate) fn random(&self, rows: usize, columns: usize) -> Table {
        let mut rng = self.rng.borrow_mut();
        (0..rows).map(|_| (0..columns).map(|_| rng.random_range(-1.0..1.0)).collect()).collect()
    }

    /// Values that 8 bits hold exactly, with a scale that differs from group to group.
    pub(crate) fn activations(&self, tokens: usize, columns: usize) -> Table {
        let exact = |(at, value): (usize, &f32)| {
            (if at % GROUP == 0 { 127.0 } else { (value * 127.0).round() }) / (32 << (at / GROUP % 3)) as f32
        };
        self.random(tokens, columns).iter().map(|row| row.iter().enumerate().map(exact).collect()).collect()
    }

    pub(crate) fn pack(&self, format: Format, columns: usize, file_rows: &[Vec<u8>]) -> Result<(GpuRows, Table)> {
        let stride = format.packed_bytes(columns);
        let mut packed = vec![0xff; 32 + file_rows.len() * stride];
        let mut weights = vec![vec![0.0; columns]; file_rows.len()];
        for ((row, out), floats) in file_rows.iter().zip(packed[32..].chunks_mut(stride)).zip(&mut weights) {
            block::pack(format, row, out);
            block::dequantise(format, row, floats);
        }
        let layout = RowLayout { format, rows: file_rows.len(), columns, start: 32, stride };
        Ok((GpuRows { place: self.buffer(&packed)?, layout }, weights))
    }

    pub(crate) fn matrix(&self, format: Format, rows: usize, columns: usize) -> Result<(GpuRows, Table)> {
        let file_rows: Vec<_> =
            (0..rows).map(|_| block::random_row(format, columns, &mut self.rng.borrow_mut())).collect();
        self.pack(format, columns, &file_rows)
    }

    pub(crate) fn matmul(&self, rows: &GpuRows, inputs: &[Vec<f32>]) -> Result<Table> {
        let (tokens, kernels) = (inputs.len(), self.kernels(0, inputs.len())?);
        let input = self.input(tokens, rows.layout.columns)?;
        let out = self.source(&vec![vec![7.0; rows.layout.rows]; tokens])?;
        let make_input = kernels.make_input(&self.source(inputs)?, &Transform::None, &input);
        self.run(tokens, [make_input, kernels.matmul(rows, &input, Epilogue::Store(&out), 0)])?;
        self.read(&out, tokens)
    }

    /// The error that rounding explains, as a share of the largest value. The faster GEMMs take f16 factors.
    pub(crate) fn rounding(&self, tokens: usize) -> f32 {
        if tokens > GEMV_TOKENS && self.tuning.has_half_inputs() { 2e-3 } else { 1e-4 }
    }
}
