//! Reads Fashion-MNIST's IDX files, gzipped or not.

use crate::Result;
use flate2::read::MultiGzDecoder;
use std::{fs, io::Read, path::Path};
use tensor_core::prelude::*;

pub const SIDE: usize = 28;
pub const CLASSES: [&str; 10] =
    ["T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"];

pub struct Dataset {
    /// `[count, 28, 28]`.
    pub images: Tensor<u8>,
    /// `[count]`.
    pub labels: Tensor<i64>,
}

impl Dataset {
    /// `part` is "train" or "t10k".
    pub fn read(folder: &Path, part: &str) -> Result<Dataset> {
        let images = read_idx(folder, &format!("{part}-images-idx3-ubyte"))?;
        let labels = read_idx(folder, &format!("{part}-labels-idx1-ubyte"))?.long();
        let (count, place) = (labels.numel(), folder.display());
        if count == 0 || labels.rank() != 1 || images.shape() != [count, SIDE, SIDE] {
            let found = format!("the {part} images are {:?} and the labels {:?}", images.shape(), labels.shape());
            return Err(
                format!("{place}: {found}, but they must be [n, {SIDE}, {SIDE}] and [n], with n above 0").into()
            );
        }
        let highest = labels.max(..).item();
        if highest >= CLASSES.len() as i64 {
            return Err(format!("{place}: a {part} label is {highest}, but the classes are 0 to 9").into());
        }
        Ok(Dataset { images, labels })
    }
}

fn read_idx(folder: &Path, name: &str) -> Result<Tensor<u8>> {
    let Some(path) = [folder.join(format!("{name}.gz")), folder.join(name)].into_iter().find(|path| path.is_file())
    else {
        let advice = "install Debian's dataset-fashion-mnist, or give --data a folder with the four files";
        return Err(format!("{} has no {name}.gz or {name}; {advice}", folder.display()).into());
    };
    parse(&path).map_err(|error| format!("{}: {error}", path.display()).into())
}

/// An IDX file is two zeros, a dtype (8 for bytes), a rank, each axis's size as a big-endian u32, and the elements.
fn parse(path: &Path) -> Result<Tensor<u8>> {
    let mut bytes = fs::read(path)?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let packed = std::mem::take(&mut bytes);
        MultiGzDecoder::new(&packed[..]).read_to_end(&mut bytes)?;
    }
    let [0, 0, 8, rank, rest @ ..] = &bytes[..] else { return Err("this is not an IDX file of bytes".into()) };
    let (sizes, elements) = rest.split_at_checked(4 * usize::from(*rank)).ok_or("the header is cut short")?;
    let shape: Vec<usize> = sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    Ok(Tensor::try_from_vec(elements.to_vec(), &shape[..])?)
}
