//! The mixers whose sequences have a state of fixed size, and no keys or values.

/// The gated delta rule (Yang et al., 2024).
///
/// A token's input is projected to `[q | k | v | z | beta | alpha]`: heads of queries, keys, values and output gates, and
/// then two numbers for each value head, which set how much its state learns and how much it forgets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeltaNetSpec {
    /// There are as many query heads. It divides `value_heads`.
    pub key_heads: usize,
    pub value_heads: usize,
    /// A multiple of 8, at most 256; `value_heads * head_size` is a multiple of 32.
    pub head_size: usize,
    /// How many tokens the convolution over Q, K and V sees, its own included; at least 2.
    pub taps: usize,
    /// Whether value heads take the key heads in turn. Otherwise neighbours share one.
    pub cycles_key_heads: bool,
    /// Whether the output is multiplied by the sigmoid of z, and not by its SiLU.
    pub has_sigmoid_gate: bool,
}

/// Mamba-2 (Dao and Gu, 2024). Each head's state fades, gains the outer product of x and B, and is read by C.
///
/// A token's input is projected to `[x | B | C | z | dt]`, where z gates the output and dt sets each head's time step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MambaSpec {
    pub heads: usize,
    /// A multiple of 8, at most 256; `heads * head_size` is a multiple of 32.
    pub head_size: usize,
    /// Neighbouring heads form a group, which shares its B, its C and its norm. The number divides `heads`.
    pub groups: usize,
    /// The size of a group's B or C; a multiple of 8, at most 256.
    pub state_size: usize,
    /// How many tokens the convolution over x, B and C sees, its own included; at least 2.
    pub taps: usize,
}

impl DeltaNetSpec {
    /// What is added to the squared length of a query or a key before it is scaled to a length of 1.
    pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

    pub(crate) fn key_width(&self) -> usize {
        self.key_heads * self.head_size
    }

    pub(crate) fn value_width(&self) -> usize {
        self.value_heads * self.head_size
    }

    /// The rows of Q, K and V together, which are the channels of the convolution.
    pub(crate) fn qkv_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Where beta starts in a token's projection.
    pub(crate) fn beta_start(&self) -> usize {
        self.qkv_width() + self.value_width()
    }

    pub(crate) fn projected_width(&self) -> usize {
        self.beta_start() + 2 * self.value_heads
    }

    /// The head of queries and keys that a value head reads.
    pub(crate) fn key_head_of(&self, value_head: usize) -> usize {
        if self.cycles_key_heads {
            value_head % self.key_heads
        } else {
            value_head / (self.value_heads / self.key_heads)
        }
    }

    /// The floats in the square matrices of a sequence's state: one for each value head.
    pub(crate) fn matrix_floats(&self) -> usize {
        self.value_width() * self.head_size
    }

    /// The floats of a sequence's state: its matrices, and then the convolution's earlier inputs.
    pub(crate) fn state_floats(&self) -> usize {
        self.matrix_floats() + (self.taps - 1) * self.qkv_width()
    }
}

impl MambaSpec {
    /// The size of x, of z and of the output.
    pub(crate) fn inner_width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The rows of x, B and C together, which are the channels of the convolution.
    pub(crate) fn channels(&self) -> usize {
        self.inner_width() + 2 * self.groups * self.state_size
    }

    /// Where dt starts in a token's projection.
    pub(crate) fn time_step_start(&self) -> usize {
        self.channels() + self.inner_width()
    }

    pub(crate) fn projected_width(&self) -> usize {
        self.time_step_start() + self.heads
    }

    /// The floats in the matrices of a sequence's state: one for each head.
    pub(crate) fn matrix_floats(&self) -> usize {
        self.inner_width() * self.state_size
    }

    /// The floats of a sequence's state: its matrices, and then the convolution's earlier inputs.
    pub(crate) fn state_floats(&self) -> usize {
        self.matrix_floats() + (self.taps - 1) * self.channels()
    }
}
