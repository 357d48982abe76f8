//! Borrowed matrices, in memory that Python or a `Scratch` owns.

use std::ops::Range;
use std::slice;

/// A row-major matrix. Every access is checked against its shape.
#[derive(Clone, Copy)]
pub struct View<T> {
    data: *mut T,
    pub rows: usize,
    pub columns: usize,
    pub(crate) stride: usize,
}

// SAFETY: a view only reads, except through `unsafe` methods whose callers rule out races.
unsafe impl<T: Send> Send for View<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for View<T> {}

impl<T> View<T> {
    /// Views contiguous memory as a matrix.
    ///
    /// # Safety
    /// `data` must be aligned and valid for `rows * columns` elements for as long as the view or a
    /// copy is used. While an op runs, nothing else may write the parts that it reads, or touch
    /// the parts that it writes.
    pub unsafe fn new(data: *mut T, rows: usize, columns: usize) -> Self {
        Self { data, rows, columns, stride: columns }
    }

    #[inline(always)]
    pub(crate) fn slice(mut self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns, "slice out of bounds");
        self.data = self.data.wrapping_add(rows.start * self.stride + columns.start);
        (self.rows, self.columns) = (rows.len(), columns.len());
        self
    }

    #[inline(always)]
    pub(crate) fn take_rows(self, rows: Range<usize>) -> Self {
        let columns = 0..self.columns;
        self.slice(rows, columns)
    }

    #[inline(always)]
    pub(crate) fn take_columns(self, columns: Range<usize>) -> Self {
        let rows = 0..self.rows;
        self.slice(rows, columns)
    }

    /// Reinterprets row `row`, from element `start` on, as a matrix of another element type. Only
    /// plain numbers are viewed, for which every bit pattern is valid.
    #[inline(always)]
    pub(crate) fn reshape<U>(&self, row: usize, start: usize, shape: [usize; 2]) -> View<U> {
        let [rows, columns] = shape;
        let bytes = rows.saturating_mul(columns).saturating_mul(size_of::<U>());
        let inside = start <= self.columns && bytes <= (self.columns - start) * size_of::<T>();
        let data = self.pointer(row).wrapping_add(start).cast::<U>();
        assert!(inside && data.is_aligned(), "matrix out of bounds or misaligned");
        View { data, rows, columns, stride: columns }
    }

    /// Reinterprets a contiguous matrix as one row of another element type.
    #[inline(always)]
    pub(crate) fn flatten<U>(&self) -> View<U> {
        let columns = self.rows * self.columns * size_of::<T>() / size_of::<U>();
        let data = self.data.cast::<U>();
        assert!(self.stride == self.columns && data.is_aligned());
        View { data, rows: 1, columns, stride: columns }
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.data.addr()..self.data.addr() + self.rows * self.stride * size_of::<T>()
    }

    pub(crate) fn bytes(&self) -> View<u8> {
        let [columns, stride] = [self.columns, self.stride].map(|count| count * size_of::<T>());
        View { data: self.data.cast(), rows: self.rows, columns, stride }
    }

    #[inline(always)]
    pub(crate) fn pointer(&self, row: usize) -> *mut T {
        assert!(row < self.rows, "row out of bounds");
        self.data.wrapping_add(row * self.stride)
    }

    #[inline(always)]
    pub(crate) fn row<'a>(&self, row: usize) -> &'a [T] {
        // SAFETY: the row is inside the matrix, which `new` was promised to be valid.
        unsafe { slice::from_raw_parts(self.pointer(row), self.columns) }
    }

    /// # Safety
    /// Nothing else may use this row of the view while the slice lives.
    #[inline(always)]
    pub(crate) unsafe fn row_mut<'a>(&self, row: usize) -> &'a mut [T] {
        // SAFETY: as in `row`, and the caller has it to itself.
        unsafe { slice::from_raw_parts_mut(self.pointer(row), self.columns) }
    }
}

impl<T: Copy> View<T> {
    /// # Safety
    /// Nothing else may use this view meanwhile.
    #[inline(never)]
    pub(crate) unsafe fn copy_from(&self, from: Self) {
        for row in 0..self.rows {
            // SAFETY: the caller's promise.
            unsafe { self.row_mut(row).copy_from_slice(from.row(row)) };
        }
    }
}
