//! Shows training in the terminal: a progress bar, and a plot of the loss.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

/// A bar on standard error. In a log file it is a line every ten seconds.
pub struct Progress {
    first: usize,
    last: usize,
    start: Instant,
    shown: Instant,
}

impl Progress {
    /// For a run that has taken `first` steps and will stop after `last`.
    pub fn new(first: usize, last: usize) -> Progress {
        Progress { first, last, start: Instant::now(), shown: Instant::now() }
    }

    /// `losses` has one value for each step so far.
    pub fn update(&mut self, losses: &[f32]) {
        const WIDTH: usize = 30;
        let terminal = stderr().is_terminal();
        if self.shown.elapsed() < Duration::from_millis(if terminal { 100 } else { 10_000 }) {
            return;
        }
        self.shown = Instant::now();
        let (step, last) = (losses.len(), self.last);
        let left = self.seconds() * (last - step) as f64 / (step - self.first) as f64;
        let (bar, loss) = ("#".repeat(WIDTH * step / last), recent(losses));
        let line = format!("[{bar:.<WIDTH$}] step {step}/{last}, loss {loss:.3}, {left:.0} s left");
        if terminal { eprint!("\r\x1b[K{line}") } else { eprintln!("{line}") }
    }

    /// Takes the bar away, to print something else.
    pub fn clear(&self) {
        if stderr().is_terminal() {
            eprint!("\r\x1b[K");
        }
    }

    pub fn seconds(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }
}

/// The mean loss of the last few steps.
pub fn recent(losses: &[f32]) -> f32 {
    mean(&losses[losses.len().saturating_sub(50)..])
}

fn mean(values: &[f32]) -> f32 {
    values.iter().sum::<f32>() / values.len() as f32
}

/// Draws the loss against the step. Each column is the mean of its steps.
pub fn plot(losses: &[f32]) -> String {
    const ROWS: usize = 12;
    let (steps, width) = (losses.len(), losses.len().min(64));
    let columns: Vec<f32> = (0..width).map(|i| mean(&losses[i * steps / width..(i + 1) * steps / width])).collect();
    let top = columns.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    let mut text = "  loss\n".to_owned();
    for row in (0..ROWS).rev() {
        let cell = |loss: &f32| {
            let eighths = ((loss / top * ROWS as f32 - row as f32) * 8.0).round() as usize;
            [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][eighths.min(8)]
        };
        let cells: String = columns.iter().map(cell).collect();
        text += &format!("{:6.2} │{}\n", top * (row + 1) as f32 / ROWS as f32, cells.trim_end());
    }
    text + &format!("       └{}\n        {:>width$}", "─".repeat(width), format!("step {steps}"))
}
