//! The ways to run some tasks to their end.

use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use futures::executor::LocalPool;
use futures::future::{BoxFuture, try_join_all};
use futures::task::SpawnExt;

pub type Task = BoxFuture<'static, ()>;

pub fn smol_on_one_thread(tasks: Vec<Task>) {
    let executor = smol::LocalExecutor::new();
    let running: Vec<_> = tasks.into_iter().map(|task| executor.spawn(task)).collect();
    smol::block_on(executor.run(futures::future::join_all(running)));
}

fn tokio(mut builder: tokio::runtime::Builder, tasks: Vec<Task>) {
    let runtime = builder.worker_threads(2).build().unwrap();
    let running = tasks.into_iter().map(|task| runtime.spawn(task));
    runtime.block_on(try_join_all(running)).unwrap();
}

pub fn tokio_on_one_thread(tasks: Vec<Task>) {
    tokio(tokio::runtime::Builder::new_current_thread(), tasks);
}

/// Tasks move from thread to thread here.
pub fn tokio_on_two_threads(tasks: Vec<Task>) {
    tokio(tokio::runtime::Builder::new_multi_thread(), tasks);
}

pub fn futures_on_one_thread(tasks: Vec<Task>) {
    let mut pool = LocalPool::new();
    tasks
        .into_iter()
        .for_each(|task| pool.spawner().spawn(task).unwrap());
    pool.run();
}

pub fn futures_on_a_thread_each(tasks: Vec<Task>) {
    thread::scope(|scope| {
        for task in tasks {
            scope.spawn(|| futures::executor::block_on(task));
        }
    });
}

/// Polls in turn, with a waker that does nothing.
pub fn polling_loop(mut tasks: Vec<Task>) {
    let mut cx = Context::from_waker(Waker::noop());
    while !tasks.is_empty() {
        tasks.retain_mut(|task| task.as_mut().poll(&mut cx).is_pending());
    }
}

/// Fails if `test` does, or if it hangs.
pub fn within_a_minute(test: impl FnOnce() + Send + 'static) {
    let (done, finished) = mpsc::channel();
    thread::spawn(move || {
        test();
        done.send(())
    });
    finished
        .recv_timeout(Duration::from_secs(60))
        .expect("the test panicked or hung");
}

/// Makes a test for each executor, which runs the tasks of `$ranks(size)` for two and three ranks.
macro_rules! under_every_executor {
    ($ranks:ident) => {
        $crate::executors::under_every_executor!($ranks:
            smol_on_one_thread, tokio_on_one_thread, tokio_on_two_threads, futures_on_one_thread,
            futures_on_a_thread_each, polling_loop
        );
    };
    ($ranks:ident: $($executor:ident),*) => {$(
        #[test]
        fn $executor() {
            for size in [2, 3] {
                $crate::executors::within_a_minute(move || $crate::executors::$executor($ranks(size)));
            }
        }
    )*};
}
pub(crate) use under_every_executor;
