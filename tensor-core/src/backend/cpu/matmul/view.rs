//! A matrix in memory with its type erased, so that the code around the inner loops compiles once.

/// The address of element (0, 0), and the bytes from one row and from one column to the next.
///
/// Moving a view is safe and may leave its allocation. Whoever reads or writes answers for that.
#[derive(Clone, Copy)]
pub struct View {
    pub start: *mut u8,
    pub row: isize,
    pub col: isize,
}

// SAFETY: following the pointer is `unsafe`, and whoever does so answers for data races.
unsafe impl Sync for View {}

impl View {
    /// Rows that begin `row` elements apart, of adjacent elements of `size` bytes.
    #[inline(always)]
    pub fn rows(start: *mut u8, row: usize, size: usize) -> View {
        View { start, row: (row * size) as isize, col: size as isize }
    }

    /// The view that starts at element (`i`, `j`).
    #[inline(always)]
    pub fn from(self, i: usize, j: usize) -> View {
        View { start: self.at(i, j), ..self }
    }

    /// The address of element (`i`, `j`).
    #[inline(always)]
    pub fn at<T>(self, i: usize, j: usize) -> *mut T {
        let bytes = (i as isize).wrapping_mul(self.row).wrapping_add((j as isize).wrapping_mul(self.col));
        self.start.wrapping_offset(bytes).cast()
    }

    #[inline(always)]
    pub fn shifted(self, bytes: isize) -> View {
        View { start: self.start.wrapping_offset(bytes), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> View {
        View { start: self.start, row: self.col, col: self.row }
    }
}
