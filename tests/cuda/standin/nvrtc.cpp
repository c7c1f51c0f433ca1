// NVRTC, by way of the host's compiler. STANDIN_PLANT="old=>new" changes the source first, to plant a bug.
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "standin.h"

struct Program {
    std::string source, log, image;
};

static std::string contents(const std::string& path) {
    std::stringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

EXPORT int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, 0; }
EXPORT int nvrtcCreateProgram(Program** program, const char* source, const char*, int, void*, void*) { return *program = new Program{source}, 0; }
EXPORT int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
EXPORT int nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, 0; }
EXPORT int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), 0; }
EXPORT int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->image.size(), 0; }
EXPORT int nvrtcGetCUBIN(Program* program, char* image) { return program->image.copy(image, std::string::npos), 0; }

EXPORT int nvrtcCompileProgram(Program* program, int, const char**) {
    const int FAILED = 6;
    std::string source = program->source, plant = getenv("STANDIN_PLANT") ? getenv("STANDIN_PLANT") : "=>";
    size_t arrow = plant.find("=>"), at = source.find(plant.substr(0, arrow));
    if (at == std::string::npos) return program->log = "there is nowhere to plant the bug", FAILED;
    source.replace(at, arrow, plant.substr(arrow + 2));
    const std::string mark = "\nKERNEL ";
    for (at = 0; (at = program->source.find(mark, at)) != std::string::npos;) {
        at += mark.size();
        source += "STANDIN_KERNEL(" + program->source.substr(at, program->source.find('(', at) - at) + ")\n";
    }

    std::string folder = std::filesystem::temp_directory_path() / "standin-XXXXXX";
    if (!mkdtemp(folder.data())) return FAILED;
    std::ofstream(folder + "/kernels.cpp") << source;
    int status = system(("cd '" + folder + "' && " COMPILE_KERNELS " -o kernels.so 2> log").c_str());
    std::string library = contents(folder + "/kernels.so");
    size_t size = library.size();
    program->log = contents(folder + "/log"), program->image = std::string((char*)&size, sizeof size) + library;
    std::filesystem::remove_all(folder);
    return status ? FAILED : 0;
}
