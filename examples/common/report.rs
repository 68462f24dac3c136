//! Shows training in the terminal: a progress bar, and a plot of the loss.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::time::{Duration, Instant};

/// A bar on standard error. In a log file it is a line every ten seconds.
pub struct Progress {
    bar: ProgressBar,
    logged: Instant,
    first: usize,
    /// With this, it also shows the tokens a second.
    pub tokens_in_step: Option<usize>,
}

impl Progress {
    /// For a run that has taken `first` steps and will stop after `last`.
    pub fn new(first: usize, last: usize) -> Progress {
        let style = ProgressStyle::with_template("{bar:30} {msg}, {eta} left").expect("the template is valid");
        let bar = ProgressBar::new(last as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        bar.set_position(first as u64);
        bar.reset_eta();
        Progress { bar, logged: Instant::now(), first, tokens_in_step: None }
    }

    /// `losses` has one value for each step so far.
    pub fn update(&mut self, losses: &[f32]) {
        let (step, last) = (losses.len(), self.bar.length().unwrap_or(0));
        self.bar.set_position(step as u64);
        let rate = self.tokens_in_step.map(|tokens| ((step - self.first) * tokens) as f64 / self.seconds());
        let rate = rate.map_or(String::new(), |rate| format!(", {rate:.0} tokens a second"));
        self.bar.set_message(format!("step {step}/{last}, loss {:.3}{rate}", recent(losses)));
        if self.bar.is_hidden() && self.logged.elapsed() >= Duration::from_secs(10) {
            self.logged = Instant::now();
            eprintln!("{}, {} s left", self.bar.message(), self.bar.eta().as_secs());
        }
    }

    /// Takes the bar away until the next update, to print something else.
    pub fn clear(&self) {
        let style = self.bar.style();
        self.bar.set_style(ProgressStyle::with_template("").expect("the template is valid"));
        self.bar.force_draw();
        self.bar.set_style(style);
    }

    pub fn seconds(&self) -> f64 {
        self.bar.elapsed().as_secs_f64()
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
