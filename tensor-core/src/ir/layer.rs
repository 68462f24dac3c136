//! The layers that have kernels of their own.

/// A fused layer, as a trace keeps it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(clippy::enum_variant_names, reason = "`LayerNorm` is that layer's name")]
pub enum Layer {
    /// Takes the input, the weight and the bias, and normalises this many trailing axes.
    LayerNorm { axes: usize, eps: f64 },
    /// Takes a batch of images, the weight and perhaps a bias.
    Conv { stride: [usize; 2], padding: [usize; 2], dilation: [usize; 2], groups: usize },
    /// Takes a batch of images.
    MaxPool(Window),
    /// Takes a batch of images.
    AvgPool { window: Window, count_padding: bool },
    /// Takes the input, two weights, and as its settings say two biases, the states and the lengths.
    Recurrent { cell: Cell, reverse: bool, bias: bool, initial: bool, lengths: bool },
}

/// How a window slides over a plane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    /// Whether a last window may hang over the end.
    pub ceil: bool,
}

/// The kind of a recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    /// Its op takes the four gates and the cell state, and gives the hidden and the cell state.
    Lstm,
    /// Its op takes the two gates, the input's and the state's share of the candidate, and the state.
    Gru,
}

impl Cell {
    /// The rows of the weights, in hidden sizes.
    pub fn gates(self) -> usize {
        if self == Cell::Lstm { 4 } else { 3 }
    }
}
