//! `millrace._native`: the Python face of [`millrace_native`]. The package's own modules are its only callers, and
//! `millrace/_native.pyi` has its types.
//!
//! Every call that can wait releases the GIL, and keeps its buffers exported meanwhile, so that Python can neither move
//! nor free them. A read still answers Ctrl-C.
#![allow(unsafe_code)]

use std::{
    fs, io,
    os::fd::{AsRawFd, FromRawFd, IntoRawFd},
    path::PathBuf,
    sync::Arc,
};

use millrace_native::{File, Read};
use pyo3::{
    buffer::PyUntypedBuffer,
    exceptions::{PyOSError, PyTypeError, PyValueError},
    prelude::*,
    types::PyBytes,
};

/// The exception that Python's own file calls would raise.
fn raised(error: io::Error, path: Option<&PathBuf>) -> PyErr {
    let Some(errno) = error.raw_os_error() else { return error.into() };
    let text = error.to_string();
    let reason = match errno {
        libc::ESPIPE => "a terminal or a pipe cannot be used here: use Python's own open()",
        _ => text.split(" (os error").next().unwrap_or_default(),
    };
    let reason = reason.to_owned();
    match path {
        Some(path) => PyOSError::new_err((errno, reason, path.clone().into_os_string())),
        None => PyOSError::new_err((errno, reason)),
    }
}

/// An open file.
#[pyclass(module = "millrace._native")]
struct Descriptor {
    /// `None` once it is closed. A call in another thread may still have the file.
    file: Option<Arc<File>>,
}

fn file_of(descriptor: &Bound<Descriptor>) -> PyResult<Arc<File>> {
    descriptor.borrow().file.clone().ok_or_else(|| PyValueError::new_err("I/O operation on closed file"))
}

#[pymethods]
impl Descriptor {
    /// Takes over a descriptor that `os.open` has made.
    #[new]
    fn new(py: Python, number: i32) -> PyResult<Self> {
        // SAFETY: the caller gives the descriptor up.
        let file = unsafe { fs::File::from_raw_fd(number) };
        let file = py.detach(|| File::new(file)).map_err(|error| raised(error, None))?;
        Ok(Self { file: Some(Arc::new(file)) })
    }

    fn fileno(this: &Bound<Self>) -> PyResult<i32> {
        Ok(file_of(this)?.as_std().as_raw_fd())
    }

    fn is_native(this: &Bound<Self>) -> PyResult<bool> {
        Ok(file_of(this)?.is_native())
    }

    #[pyo3(signature = (offset, whence = libc::SEEK_SET))]
    fn seek(this: &Bound<Self>, offset: i64, whence: i32) -> PyResult<u64> {
        let file = file_of(this)?;
        this.py().detach(|| seek(&file, offset, whence)).map_err(|error| raised(error, None))
    }

    /// Writes at the descriptor's position, and moves that.
    fn write(this: &Bound<Self>, data: &Bound<PyAny>) -> PyResult<usize> {
        let file = file_of(this)?;
        let data = contiguous(data)?;
        // SAFETY: the buffer stays exported until after the write.
        let bytes = unsafe { bytes_of(&data).as_ref() };
        let len = bytes.len() as i64;
        let write = || {
            // Taking the range first keeps processes that have inherited the file from writing over each other.
            let end = seek(&file, len, libc::SEEK_CUR)?;
            // The position of `/dev/null` stays at zero.
            millrace_native::write(&file, end.saturating_sub(len as u64), bytes)
                .inspect_err(|_| _ = seek(&file, -len, libc::SEEK_CUR))
        };
        this.py().detach(write).map_err(|error| raised(error, None))?;
        Ok(bytes.len())
    }

    /// Raises if buffered writes have been lost, as `os.close` does.
    fn close(this: &Bound<Self>) -> PyResult<()> {
        let Some(file) = this.borrow_mut().file.take() else { return Ok(()) };
        let close = move || {
            let file =
                Arc::try_unwrap(file).map(File::into_std).or_else(|shared| shared.as_std().try_clone())?;
            // SAFETY: the descriptor has just been given up.
            if unsafe { libc::close(file.into_raw_fd()) } == 0 {
                Ok(())
            } else {
                Err(io::Error::last_os_error())
            }
        };
        this.py().detach(close).map_err(|error| raised(error, None))
    }
}

fn seek(file: &File, offset: i64, whence: i32) -> io::Result<u64> {
    // SAFETY: the descriptor is open, and the rest are plain numbers.
    let position = unsafe { libc::lseek(file.as_std().as_raw_fd(), offset, whence) };
    position.try_into().map_err(|_| io::Error::last_os_error())
}

fn contiguous(object: &Bound<PyAny>) -> PyResult<PyUntypedBuffer> {
    let buffer = PyUntypedBuffer::get(object).map_err(|cause| {
        PyTypeError::new_err(format!(
            "a buffer must have bytes and a dimension, as a bytearray, a NumPy array or tensor.numpy() has: {}",
            cause.value(object.py())
        ))
    })?;
    if !buffer.is_c_contiguous() {
        return Err(PyValueError::new_err("the buffer is not C-contiguous: use a contiguous copy of it"));
    }
    Ok(buffer)
}

fn bytes_of(buffer: &PyUntypedBuffer) -> std::ptr::NonNull<[u8]> {
    let start = std::ptr::NonNull::new(buffer.buf_ptr().cast()).unwrap_or(std::ptr::NonNull::dangling());
    std::ptr::NonNull::slice_from_raw_parts(start, buffer.len_bytes())
}

fn read_detached(py: Python, reads: Vec<Read>) -> PyResult<Vec<usize>> {
    let check_signals = || Python::attach(|py| py.check_signals()).map_err(io::Error::other);
    py.detach(|| millrace_native::read(reads, &mut { check_signals })).map_err(|error| raised(error, None))
}

/// Opens files to read, several at once.
#[pyfunction]
fn open_all(py: Python, paths: Vec<PathBuf>) -> PyResult<Vec<Descriptor>> {
    let opened = py.detach(|| millrace_native::open_all(&paths)).into_iter().zip(&paths);
    let descriptor = |file| Descriptor { file: Some(Arc::new(file)) };
    opened.map(|(file, path)| file.map(descriptor).map_err(|error| raised(error, Some(path)))).collect()
}

#[pyfunction]
fn read_into(py: Python, ranges: Vec<(Bound<Descriptor>, u64, Bound<PyAny>)>) -> PyResult<Vec<usize>> {
    let mut held = Vec::with_capacity(ranges.len());
    for (descriptor, offset, buffer) in &ranges {
        let buffer = contiguous(buffer)?;
        if buffer.readonly() {
            return Err(PyTypeError::new_err("the buffer is read-only: use a bytearray or a writable array"));
        }
        held.push((file_of(descriptor)?, *offset, buffer));
    }
    let reads = held.iter().map(|(file, offset, buffer)| Read {
        file,
        offset: *offset,
        // SAFETY: each buffer is writable, and stays exported until after the read.
        buffer: unsafe { bytes_of(buffer).as_mut() },
    });
    read_detached(py, reads.collect())
}

#[pyfunction]
fn read_bytes<'py>(
    py: Python<'py>,
    ranges: Vec<(Bound<Descriptor>, u64, usize)>,
) -> PyResult<Vec<Bound<'py, PyBytes>>> {
    let files = ranges.iter().map(|(descriptor, ..)| file_of(descriptor)).collect::<PyResult<Vec<_>>>()?;
    let mut results = Vec::with_capacity(ranges.len());
    let mut reads = Vec::with_capacity(ranges.len());
    for (file, &(_, offset, len)) in files.iter().zip(&ranges) {
        // SAFETY: the object is new, so nothing else sees its bytes, and only those that are filled are ever returned.
        unsafe {
            let made = pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), len.try_into()?);
            results.push(Bound::from_owned_ptr_or_err(py, made)?.cast_into_unchecked::<PyBytes>());
            let buffer = std::slice::from_raw_parts_mut(pyo3::ffi::PyBytes_AsString(made).cast(), len);
            reads.push(Read { file, offset, buffer });
        }
    }
    let lens = read_detached(py, reads)?;
    let cut = |(bytes, len): (Bound<'py, PyBytes>, usize)| match bytes.as_bytes() {
        whole if whole.len() == len => bytes,
        whole => PyBytes::new(py, &whole[..len]),
    };
    Ok(results.into_iter().zip(lens).map(cut).collect())
}

/// The checksum of zip files, at several times the speed of PyTorch's.
#[pyfunction]
fn crc32(data: &Bound<PyAny>) -> PyResult<u32> {
    let buffer = contiguous(data)?;
    // SAFETY: the buffer stays exported until it has been summed.
    let bytes = unsafe { bytes_of(&buffer).as_ref() };
    Ok(data.py().detach(|| crc_fast::crc32_iso_hdlc(bytes)))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Descriptor>()?;
    module.add_function(wrap_pyfunction!(crc32, module)?)?;
    module.add_function(wrap_pyfunction!(open_all, module)?)?;
    module.add_function(wrap_pyfunction!(read_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(read_into, module)?)
}
