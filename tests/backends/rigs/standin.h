// The core of a strict stand-in for a GPU driver. It is no hardware and computes nothing.
//
// A copy runs only when something waits for it, so memory that is reused too early shows as wrong
// data. As on a real driver, freeing or unregistering waits for all work on the device.
// Whatever a real driver refuses, or what would corrupt data there, is a violation: the
// call fails, and a line goes to stderr, where the rig finds it whichever process wrote it.
//
// cuda.c and hip.c put each vendor's API, from its real header, on top. They define E_* first.
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_DEVICES = 8, MAX_ITEMS = 4096 };
enum { GLOBAL, THREAD_LOCAL, RELAXED };  // capture modes, as both vendors number them

typedef struct {
  int device, mode;
  bool blocking, capturing, invalidated;
  pthread_t capturer;
} Stream;

typedef struct Copy {
  struct Copy *next;
  long number;
  Stream *stream;
  char *target;
  const char *source;
  size_t bytes;  // 0 for a gate, or for a kernel that runs until `standin_end_kernels`
  const volatile unsigned *gate;  // holds its stream back until this is not 0
} Copy;

typedef struct {
  int device;
  long number;     // of the last copy before it
  Stream *stream;  // NULL for all of the device's
} Event;

typedef struct {
  char *start;
  size_t bytes;
  bool allocated;
} Pinned;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t kernels_ended = PTHREAD_COND_INITIALIZER;
static pid_t starter;  // the process that initialised the driver
static bool active[MAX_DEVICES], touched[MAX_DEVICES];
static Stream default_streams[MAX_DEVICES], streams[MAX_ITEMS];
static Pinned pinned[MAX_ITEMS];
static int stream_count, pinned_count;
static Copy *pending;
static long copies, events, registrations, unpins, context_events;
static __thread int thread_mode = GLOBAL;

static long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? atol(text) : otherwise;
}

static int device_count(void) { return setting("STANDIN_DEVICES", 2); }
static bool is_device(int device) { return device >= 0 && device < device_count(); }
static size_t total_memory(int device) { return (size_t)(device + 1) << 34; }

static int violation(const char *call, const char *what, int error) {
  fprintf(stderr, "stand-in violation: %s: %s\n", call, what);
  return error;
}

static void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

#define REFUSE(error, what) return violation(call, what, error)
#define TRY(step) \
  do { int failure = (step); if (failure) return failure; } while (0)
#define LOCKED \
  pthread_mutex_t *held __attribute__((cleanup(unlock))) = &mutex; pthread_mutex_lock(held)
#define ENTER                                                                          \
  const char *call = __func__;                                                         \
  if (starter && starter != getpid()) REFUSE(E_NOT_INITIALIZED, "in a forked child");  \
  LOCKED

static int start(void) {
  if (!device_count()) return E_NO_DEVICE;
  if (!starter)
    for (int device = 0; device < MAX_DEVICES; device++) default_streams[device].device = device;
  starter = getpid();
  return 0;
}

// Graph capture

// Allocations, frees and queries: the calls that the capture modes govern.
static int potentially_unsafe(const char *call) {
  bool broke = false;
  for (Stream *s = streams; thread_mode != RELAXED && s < streams + stream_count; s++) {
    bool own = pthread_equal(s->capturer, pthread_self());
    if (s->capturing && (own ? s->mode != RELAXED : s->mode == GLOBAL && thread_mode == GLOBAL))
      broke = s->invalidated = true;
  }
  if (broke) REFUSE(E_CAPTURE_UNSUPPORTED, "invalidated a capture");
  return 0;
}

// Device-wide calls, which no mode allows; or uses of the default stream, which joins blocking ones.
static int conflicts_with_capture(const char *call, int device, bool only_blocking) {
  bool broke = false;
  for (Stream *s = streams; s < streams + stream_count; s++)
    if (s->capturing && s->device == device && (s->blocking || !only_blocking))
      broke = s->invalidated = true;
  if (broke) REFUSE(E_CAPTURE_UNSUPPORTED, "invalidated a capture");
  return 0;
}

static int capture_status(int device, Stream *stream, int *status) {
  *status = stream && stream->capturing ? 1 + stream->invalidated : 0;
  for (Stream *s = streams; !stream && s < streams + stream_count; s++)
    if (s->capturing && s->blocking && s->device == device) return E_CAPTURE_IMPLICIT;
  return 0;
}

static int begin_capture(const char *call, Stream *stream, int mode) {
  if (!stream || stream->capturing) REFUSE(E_INVALID_VALUE, "this stream cannot capture");
  *stream = (Stream){stream->device, mode, stream->blocking, true, false, pthread_self()};
  return 0;
}

static int end_capture(Stream *stream) {
  stream->capturing = false;
  return stream->invalidated ? E_CAPTURE_INVALIDATED : 0;
}

static int exchange_mode(int mode) {
  int previous = thread_mode;
  thread_mode = mode;
  return previous;
}

// Host memory

static Pinned *overlapping(const char *start, size_t bytes) {
  for (Pinned *p = pinned; p < pinned + pinned_count; p++)
    if (start < p->start + p->bytes && p->start < start + bytes) return p;
  return NULL;
}

static int pin(const char *call, int device, char *start, size_t bytes, bool portable, bool own) {
  TRY(potentially_unsafe(call));
  touched[device] = true;
  if (!bytes) REFUSE(E_INVALID_VALUE, "no bytes");
  if (!portable) REFUSE(E_INVALID_VALUE, "pinned for one device only");
  if (overlapping(start, bytes)) REFUSE(E_ALREADY_REGISTERED, "overlaps pinned memory");
  if (!own) TRY(setting("STANDIN_REGISTER_ERROR", 0));
  size_t total = bytes;
  for (Pinned *p = pinned; p < pinned + pinned_count; p++) total += p->bytes;
  if (pinned_count == MAX_ITEMS || total > (size_t)setting("STANDIN_PINNED_BYTES", 1L << 33))
    return E_OUT_OF_MEMORY;
  pinned[pinned_count++] = (Pinned){start, bytes, own};
  registrations += !own;
  return 0;
}

static int host_allocate(const char *call, int device, void **result, size_t bytes, bool portable) {
  char *start = mmap(NULL, bytes ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return E_OUT_OF_MEMORY;
  int failure = pin(call, device, start, bytes, portable, true);
  if (failure) munmap(start, bytes ?: 1);
  else *result = start;
  return failure;
}

static void run_until(const Event *event);

static int unpin(const char *call, int device, char *start, bool own) {
  TRY(potentially_unsafe(call));
  touched[device] = true;
  Pinned *p = overlapping(start, 1);
  if (!p || p->start != start || p->allocated != own) REFUSE(E_INVALID_VALUE, "not its base");
  for (Copy *c = pending; c; c = c->next)
    if (overlapping(c->source, c->bytes) == p || overlapping((char *)c->gate, 1) == p)
      REFUSE(E_INVALID_VALUE, "a copy still reads it");
  if (msync((void *)((size_t)start & -(size_t)getpagesize()), 1, MS_ASYNC))
    REFUSE(E_INVALID_VALUE, "unmapped while it was pinned");
  run_until(&(Event){device, copies, NULL});
  unpins++;
  p = overlapping(start, 1);  // the table may have changed meanwhile
  if (own) munmap(start, p->bytes);
  *p = pinned[--pinned_count];
  return 0;
}

// Streams, copies and events

static Stream *new_stream(int device, bool blocking) {
  if (stream_count == MAX_ITEMS) abort();
  active[device] = touched[device] = true;
  streams[stream_count] = (Stream){.device = device, .blocking = blocking};
  return &streams[stream_count++];
}

static int use_stream(const char *call, int device, Stream **stream) {
  if (!*stream) {
    *stream = &default_streams[device];
    TRY(conflicts_with_capture(call, device, true));
  }
  if ((*stream)->capturing) {
    (*stream)->invalidated = true;
    REFUSE(E_CAPTURE_UNSUPPORTED, "would become part of a captured graph");
  }
  active[(*stream)->device] = touched[(*stream)->device] = true;
  return 0;
}

static Copy *enqueue(Stream *stream, char *target, const char *source, size_t bytes) {
  Copy **last = &pending;
  while (*last) last = &(*last)->next;
  *last = malloc(sizeof(Copy));
  **last = (Copy){NULL, ++copies, stream, target, source, bytes};
  return *last;
}

static int copy_later(const char *call, int device, Stream *stream, char *target,
                      const char *source, size_t bytes) {
  TRY(use_stream(call, device, &stream));
  Pinned *p = overlapping(source, bytes);
  if (!p) {  // pageable memory is staged before the call returns
    memcpy(target, source, bytes);
    return 0;
  }
  if (source < p->start || source + bytes > p->start + p->bytes)
    REFUSE(E_INVALID_VALUE, "crosses the edge of a registration");
  enqueue(stream, target, source, bytes);
  return 0;
}

static int download_later(const char *call, int device, Stream *stream, char *target,
                          const char *source, size_t bytes) {
  TRY(use_stream(call, device, &stream));
  if (!overlapping(target, bytes)) REFUSE(E_INVALID_VALUE, "a download that would block");
  enqueue(stream, target, source, bytes);
  return 0;
}

static int hold(const char *call, int device, Stream *stream, const volatile unsigned *gate) {
  TRY(use_stream(call, device, &stream));
  enqueue(stream, NULL, NULL, 0)->gate = gate;
  return 0;
}

static int device_allocate(const char *call, int device, void **result, size_t bytes) {
  TRY(potentially_unsafe(call));
  touched[device] = true;
  *result = calloc(1, bytes);
  return 0;
}

static int device_free(const char *call, int device, void *start) {
  TRY(potentially_unsafe(call));
  run_until(&(Event){device, copies, NULL});
  free(start);
  return 0;
}

static bool precedes(const Copy *copy, const Event *event) {
  if (copy->number > event->number || copy->stream->device != event->device) return false;
  if (event->stream == &default_streams[event->device] && copy->stream->blocking) return true;
  return !event->stream || event->stream == copy->stream;
}

static void run_until(const Event *event) {
  for (Copy **link = &pending; *link;) {
    Copy *copy = *link;
    if (precedes(copy, event) && copy->gate && !*copy->gate) {
      pthread_mutex_unlock(&mutex);
      usleep(200);
      pthread_mutex_lock(&mutex);
      link = &pending;
    } else if (precedes(copy, event) && !copy->bytes && !copy->gate) {
      pthread_cond_wait(&kernels_ended, &mutex);
      link = &pending;
    } else if (precedes(copy, event)) {
      if (copy->bytes) memcpy(copy->target, copy->source, copy->bytes);
      *link = copy->next;
      free(copy);
    } else {
      link = &copy->next;
    }
  }
}

static Event *new_event(int device) {
  Event *event = calloc(1, sizeof(Event));
  event->device = device;
  touched[device] = true;
  events++;
  return event;
}

static int record(const char *call, int device, Event *event, Stream *stream) {
  TRY(use_stream(call, device, &stream));
  if (stream->device != event->device) REFUSE(E_INVALID_HANDLE, "an event of another device");
  *event = (Event){event->device, copies, stream};
  return 0;
}

static int query(const char *call, const Event *event) {
  TRY(potentially_unsafe(call));
  for (Copy *copy = pending; copy; copy = copy->next)
    if (precedes(copy, event)) return E_NOT_READY;
  return 0;
}

static int wait_for(const char *call, const Event *event) {
  TRY(potentially_unsafe(call));
  run_until(event);
  return 0;
}

static int synchronize(const char *call, int device) {
  TRY(conflicts_with_capture(call, device, false));
  touched[device] = true;
  run_until(&(Event){device, copies, NULL});
  return 0;
}

static int memory_info(int device, size_t *free_bytes, size_t *total) {
  touched[device] = true;
  *total = total_memory(device);
  *free_bytes = *total - (1 << 30);
  return 0;
}

static int bus_id(char *text, int length, int device) {
  snprintf(text, length, "0000:%02X:00.0", 0xA0 + device);
  return 0;
}

// For the tests

int standin_started(void) { return starter != 0; }
int standin_touched(int device) { return touched[device]; }
void standin_touch(int device) { active[device] = touched[device] = true; }
int standin_thread_mode(void) { return thread_mode; }
int standin_pinned_ranges(void) { return pinned_count; }
int standin_events(void) { return events; }
int standin_context_events(void) { return context_events; }
int standin_registrations(void) { return registrations; }

int standin_unpins(void) { return unpins; }

// Like a receive that no peer has answered yet.
void standin_launch_endless_kernel(Stream *stream) {
  LOCKED;
  enqueue(stream, NULL, NULL, 0);
}

void standin_end_kernels(void) {
  LOCKED;
  for (Copy **link = &pending; *link;) {
    Copy *copy = *link;
    if (copy->bytes || copy->gate) link = &copy->next;
    else *link = copy->next, free(copy);
  }
  pthread_cond_broadcast(&kernels_ended);
}

int standin_is_registered(const char *address) {
  LOCKED;
  Pinned *p = overlapping(address, 1);
  return p && !p->allocated;
}
