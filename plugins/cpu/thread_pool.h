// The caller's thread pool. The library creates no threads.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <new>

namespace camoquant::cpu {

// The layout of this struct is part of the C interface.
struct ThreadPool {
  using Task = void (*)(void* closure, size_t index);

  // Calls `task(closure, index)` for each index below `task_count`, in any order and on any threads, and returns when
  // all calls have finished. The default runs them on the calling thread.
  void (*run_tasks)(void* user_data, Task task, void* closure, size_t task_count) = [](void*, Task task, void* closure,
                                                                                       size_t task_count) {
    for (size_t index = 0; index < task_count; ++index) task(closure, index);
  };
  void* user_data = nullptr;

  // Divides the default grain size, which is a few microseconds of work per task.
  int32_t task_size_divisor = 1;

  // Calls `task(index)` for each index below `task_count`, and returns when all calls have finished. Adjacent indices
  // tend to run on the same thread. A thread runs no task of another parallel_for between two tasks of this one.
  template <class Function>
  void parallel_for(int64_t task_count, Function task) {
    std::atomic<bool> is_out_of_memory = false;
    auto run_guarded_task = [&](size_t index) {
      try {
        task(static_cast<int64_t>(index));
      } catch (const std::bad_alloc&) {  // An exception must not escape into the runtime's worker thread.
        is_out_of_memory = true;
      }
    };
    const Task run_task = [](void* closure, size_t index) {
      (*static_cast<decltype(run_guarded_task)*>(closure))(index);
    };
    run_tasks(user_data, run_task, &run_guarded_task, task_count);
    if (is_out_of_memory) throw std::bad_alloc();
  }
};

}  // namespace camoquant::cpu
