#pragma once

#include "src/memory/buffer.h"
#include "src/table/table_lock.h"

namespace emberkv::detail {

/// Where a table's calls run, and take turns. The tables of an Embeddings share one, so a call on
/// hundreds of them still takes a single turn.
template <class Backend>
class Venue {
  using Aside = typename Backend::Aside;

 public:
  /// A call's right to the tables, among host threads and then among streams.
  class Turn : TableLock::Guard, public Backend::Turn {
   public:
    Turn(Venue& venue, Stream stream, Access access)
        : TableLock::Guard(venue.lock, access), Backend::Turn(venue.backend, stream, access) {}
  };

  Venue(const Options& options, const MemorySource& memory) : backend(options) {
    const typename Backend::Scope scope(backend, "HashTable");
    if (backend.team_bytes() == 0) return;
    const Aside aside(backend);
    Buffer(memory, backend.team_bytes(), aside.stream(), "a table").swap(team_memory_);
    backend.set_team_memory(team_memory_.data());
    const Turn turn(*this, aside.stream(), Access::kWrite);
    fill(turn.queue(), team_memory_.data(), backend.team_bytes(), std::byte{0});
  }

  ~Venue() {
    when_idle([&](Stream stream) { team_memory_.release(stream); });
  }

  /// For destructors: runs release(stream) once all calls have finished.
  template <class Release>
  void when_idle(const Release& release) noexcept {
    const TableLock::Guard guard(lock, Access::kWrite);
    const Aside aside(backend);
    backend.wait_for_calls();
    release(aside.stream());
    aside.try_to_wait();
  }

  Backend backend;
  TableLock lock;

 private:
  Buffer team_memory_;
};

}  // namespace emberkv::detail
