// NCCL, between processes on one machine, through files in the folder STAND_IN_NCCL.
//
// A collective sends its data when it is called, and leaves NaN in its result until a stream waits for it. Like the real
// one, it refuses two ranks on one card, and waits for ever for a rank that never comes.
#include <unistd.h>

#include <deque>
#include <fstream>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

#include "stand_in.h"

using namespace std;

struct UniqueId { char folder[128]; };
struct Communicator { string folder; int rank, ranks; Context* context; uint64_t calls; };

namespace {
constexpr int SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5;
constexpr int UINT8 = 1, FLOAT32 = 7, FLOAT64 = 8, AVERAGE = 4;

auto& unfinished = *new deque<function<void()>>;
uint64_t finished;

string file(const Communicator& c, uint64_t call, int from, int to) {
    return c.folder + "/" + to_string(call) + "." + to_string(from) + "." + to_string(to);
}

// Gives each rank this message, and returns the number of the call.
uint64_t send(Communicator& c, const string& message) {
    for (int to = 0; to < c.ranks; to++) {
        string path = file(c, c.calls, c.rank, to);
        ofstream(path + "~", ios::binary) << message;
        if (rename((path + "~").c_str(), path.c_str())) abort();
    }
    return c.calls++;
}

vector<string> receive(const Communicator& c, uint64_t call) {
    vector<string> messages;
    for (int from = 0; from < c.ranks; from++) {
        string path = file(c, call, from, c.rank);
        while (access(path.c_str(), F_OK)) usleep(500);
        ostringstream message;
        message << ifstream(path, ios::binary).rdbuf();
        messages.push_back(message.str());
        unlink(path.c_str());
    }
    return messages;
}

// `root` is -1 for a mean of `type`.
int start(Communicator* c, uintptr_t from, uintptr_t to, size_t count, int type, int root, void* stream) {
    ALONE;
    size_t size = root < 0 ? size_of(type) : 1, bytes = count * size;
    if (c->context != current || !follows_all_work(stream)) return INVALID_USAGE;
    if (root >= c->ranks || !owns(from, bytes) || !owns(to, bytes) || (from | to) % size) return INVALID_ARGUMENT;
    string header = to_string(count) + " " + to_string(type) + " " + to_string(root) + "\n";
    uint64_t call = send(*c, header + (is_dry ? "" : string(on_host(from), bytes)));
    bool writes = !is_dry && (root != c->rank || from != to);
    if (writes) memset(on_host(to), 0xff, bytes);
    unfinished.push_back([=] {
        vector<string> all = receive(*c, call);
        for (string& message : all) {
            if (message.compare(0, header.size(), header)) fprintf(stderr, "the stand-in found that the ranks' collectives differ\n"), abort();
            message.erase(0, header.size());
        }
        if (writes && root >= 0) memcpy(on_host(to), all[root].data(), bytes);
        for (size_t at = 0; writes && root < 0 && at < bytes; at += size) {
            double mean = 0;
            for (string& message : all) mean += load(type, message.data() + at) / c->ranks;
            store(type, on_host(to) + at, mean);
        }
    });
    return OK;
}
}  // namespace

uint64_t collectives_started() { return finished + unfinished.size(); }

void finish_collectives(uint64_t count) {
    for (; finished < count; finished++) unfinished.front()(), unfinished.pop_front();
}

extern "C" {
int ncclGetVersion(int* version) { return *version = 22803, OK; }
const char* ncclGetErrorString(int status) { return status == INVALID_USAGE ? "invalid usage" : "another error"; }
int ncclCommGetAsyncError(Communicator*, int* status) { return *status = OK, OK; }

int ncclGetUniqueId(UniqueId* id) {
    const char* folder = getenv("STAND_IN_NCCL");
    return folder && strlen(folder) < sizeof id->folder ? (strcpy(id->folder, folder), int(OK)) : SYSTEM_ERROR;
}

int ncclCommInitRank(Communicator** made, int ranks, UniqueId id, int rank) {
    if (!current || rank < 0 || rank >= ranks) return INVALID_ARGUMENT;
    if (getenv("STAND_IN_NO_JOIN") && atoi(getenv("STAND_IN_NO_JOIN")) == rank) return SYSTEM_ERROR;
    auto c = new Communicator{id.folder, rank, ranks, current, 0};
    vector<string> cards = receive(*c, send(*c, to_string(current_card())));
    for (int i = 0; i < ranks; i++)
        for (int j = 0; j < i; j++)
            if (cards[i] == cards[j]) return INVALID_USAGE;
    return *made = c, OK;
}

int ncclCommDestroy(Communicator* c) { return unfinished.empty() ? delete c : abort(), OK; }

int ncclAllReduce(uintptr_t from, uintptr_t to, size_t count, int type, int op, Communicator* c, void* stream) {
    if (op != AVERAGE || (type != FLOAT32 && type != FLOAT64)) return INVALID_ARGUMENT;
    return start(c, from, to, count, type == FLOAT32 ? F32 : F64, -1, stream);
}

int ncclBroadcast(uintptr_t from, uintptr_t to, size_t count, int type, int root, Communicator* c, void* stream) {
    return type == UINT8 && root >= 0 ? start(c, from, to, count, type, root, stream) : INVALID_ARGUMENT;
}
}
