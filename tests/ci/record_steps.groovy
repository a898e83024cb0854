// Run a declarative Jenkinsfile against stand-ins for its steps, and print what each build did.
// Usage: groovy record_steps.groovy JENKINSFILE BUILDS_AS_JSON. An unknown step is an error.
import groovy.json.JsonOutput
import groovy.json.JsonSlurper
import org.codehaus.groovy.control.CompilerConfiguration

class StepFailed extends Exception {}

abstract class Jenkins extends Script {
    Map build
    Map env = [:]
    Map params = [:]
    List recorded = []
    boolean failed = false
    String none = null
    // The stage being run. Its directives take effect in the order in which they are written.
    Map here = [:]

    def record(String step, arguments) {
        recorded << here.subMap(['stage', 'agent', 'minutes', 'parallel']) + [step: step, arguments: arguments, env: env.clone()]
    }

    def pipeline(Closure body) { env.putAll(build.env); body() }

    def stage(String name, Closure body) {
        if (failed && !here.parallel) return
        def (outer, outerEnv) = [here, env]
        here = outer + [stage: name, minutes: null]
        env = env.clone()
        try { body() } finally { here = outer; env = outerEnv }
    }

    def stages(Closure body) { if (!here.skipped) body() }
    def parallel(Closure body) { here.parallel = true; body() }
    def when(Closure body) { body() }
    def beforeAgent(boolean value) { here.beforeAgent = value }
    def expression(Closure condition) { here.skipped = !condition() }
    def agent(body) { if (body && !(here.skipped && here.beforeAgent)) body() }

    def label(String name) {
        here.agent = name
        env.putAll(build.checkout ?: [:])  // known only once an agent has checked the code out
        record('agent', name)
    }

    def options(Closure body) { body() }
    def timeout(Map limit) { here.minutes = limit.time * [MINUTES: 1, HOURS: 60][limit.unit] }
    def logRotator(Map limits) { limits }
    def buildDiscarder(Map limits) {}
    def parameters(Closure body) { body() }
    def booleanParam(Map spec) { params[spec.name] = (build.params ?: [:]).get(spec.name, spec.defaultValue) }

    def environment(Closure body) {
        body()
        binding.variables.each { name, value -> env[name] = value.toString() }
        binding.variables.clear()
    }

    def steps(Closure body) {
        try { if (!here.skipped) body() } catch (StepFailed ignored) { failed = true }
    }

    def post(Closure body) { if (!here.skipped) body() }
    def always(Closure body) { body() }

    def sh(command) {
        if (command instanceof GString) throw new IllegalArgumentException("interpolated: $command")
        record('sh', command)
        if (command == build.failing) throw new StepFailed()
    }

    def junit(Map arguments) { record('junit', arguments) }
    def recordCoverage(Map arguments) { record('recordCoverage', arguments) }
    def publishHTML(Map arguments) { record('publishHTML', arguments.target) }
}

def configuration = new CompilerConfiguration(scriptBaseClass: Jenkins.name)
def jenkinsfile = new GroovyShell(Jenkins.classLoader, configuration).parse(new File(args[0]).text).class
println JsonOutput.toJson(new JsonSlurper().parseText(args[1]).collectEntries { name, build ->
    def script = jenkinsfile.newInstance()
    script.setBuild(build)
    script.run()
    [name, [failed: script.failed, steps: script.recorded]]
})
