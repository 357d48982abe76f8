//! The threads that programs run on.

use crate::buffers::{Array, Buffers};
use crate::sampling::SampleRequest;
use lorabay_kernels::sampling::SampleOutput;
use lorabay_kernels::{self as kernels, Core, Isa};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Lists this processor's instruction sets, fastest first.
#[pyfunction]
pub fn instruction_sets() -> Vec<&'static str> {
    Isa::available().iter().map(|isa| isa.name).collect()
}

/// The token id, its logprob, its rank, the top logprobs and the sampling mask.
type OutputTuple = (usize, f32, usize, Vec<(usize, f32)>, Vec<u8>);

#[pyclass(frozen)]
pub struct Cpu(Mutex<kernels::Cpu>);

#[pymethods]
impl Cpu {
    /// Starts the threads. By default the shards share the cores that the process's affinity and
    /// cgroup allow.
    #[new]
    #[pyo3(signature = (instruction_set, threads=None, rank=0, shards=1))]
    fn new(
        instruction_set: &str,
        threads: Option<usize>,
        rank: usize,
        shards: usize,
    ) -> PyResult<Self> {
        let isa = Isa::available().into_iter().find(|isa| isa.name == instruction_set);
        let isa = isa.ok_or_else(|| {
            PyValueError::new_err(format!("this processor has no {instruction_set}"))
        })?;
        let threads =
            threads.unwrap_or(std::thread::available_parallelism()?.get() / shards).max(1);
        Ok(Self(Mutex::new(kernels::Cpu::new(isa, threads, Core::of_shard(threads, rank, shards)))))
    }

    #[getter]
    fn threads(&self) -> usize {
        self.lock().threads()
    }

    #[getter]
    fn parallel_seconds(&self) -> f64 {
        self.lock().parallel_time().as_secs_f64()
    }

    fn sample(
        &self,
        py: Python,
        logits: Array,
        requests: Vec<SampleRequest>,
    ) -> PyResult<Vec<Option<OutputTuple>>> {
        let mut buffers = Buffers::default();
        let logits = buffers.view(logits)?;
        let requests = Vec::from_iter(requests.iter().map(SampleRequest::borrowed));
        let outputs = py.detach(|| self.lock().sample(logits, &requests));
        Ok(outputs.into_iter().map(|output| output.map(output_tuple)).collect())
    }

    fn stream(&self, memory: Array) -> PyResult<()> {
        let mut buffers = Buffers::default();
        self.lock().stream(buffers.view(memory)?);
        Ok(())
    }

    fn spin(&self, rounds: usize) -> usize {
        self.lock().spin(rounds)
    }
}

fn output_tuple(output: SampleOutput) -> OutputTuple {
    let SampleOutput { token_id, logprob, rank, top_logprobs, sampling_mask } = output;
    (token_id, logprob, rank, top_logprobs, sampling_mask)
}

impl Cpu {
    pub fn lock(&self) -> MutexGuard<'_, kernels::Cpu> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
